import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Has one more member join a group under KIP-848, and leave again. For each join it prints the seconds until the group
 * has settled, and how many partitions the others gave up beyond those that the newcomer got.
 *
 * <p>Arguments: bootstrap, topic, partitions, members, joins.
 */
public class Join implements ConsumerRebalanceListener {
    final List<KafkaConsumer<byte[], byte[]>> members = new ArrayList<>();
    int revoked;

    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        revoked += partitions.size();
    }

    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

    KafkaConsumer<byte[], byte[]> add(String bootstrap, String topic) {
        Map<String, Object> configs = Map.of(
            "bootstrap.servers", bootstrap, "group.id", topic, "group.protocol", "consumer", "enable.auto.commit", false);
        var member = new KafkaConsumer<>(configs, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        member.subscribe(List.of(topic), this);
        members.add(member);
        return member;
    }

    boolean isSettled(int partitions) {
        var sizes = members.stream().mapToInt(member -> member.assignment().size()).summaryStatistics();
        return sizes.getSum() == partitions && sizes.getMax() - sizes.getMin() <= 1;
    }

    void pollUntil(BooleanSupplier isDone) throws InterruptedException {
        while (!isDone.getAsBoolean()) {
            members.forEach(member -> member.poll(Duration.ZERO));
            Thread.sleep(50);
        }
    }

    public static void main(String[] args) throws InterruptedException {
        var group = new Join();
        int partitions = Integer.parseInt(args[2]), joins = Integer.parseInt(args[4]);
        while (group.members.size() < Integer.parseInt(args[3])) {
            group.add(args[0], args[1]);
        }
        for (int join = 0; join < joins; join++) {
            group.pollUntil(() -> group.isSettled(partitions));
            // The joins are spread over the 5 s between two heartbeats.
            long started = System.nanoTime() + 5_000_000_000L * join / joins;
            group.pollUntil(() -> System.nanoTime() >= started);
            group.revoked = 0;
            var newcomer = group.add(args[0], args[1]);
            group.pollUntil(() -> group.isSettled(partitions));
            double seconds = (System.nanoTime() - started) / 1e9;
            System.out.println(seconds + " " + (group.revoked - newcomer.assignment().size()));
            group.members.remove(newcomer);
            newcomer.close();
        }
        System.exit(0);
    }
}
