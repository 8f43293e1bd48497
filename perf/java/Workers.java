import java.time.Duration;
import java.util.BitSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Has a share group take and accept a backlog of 100-byte jobs, and prints the jobs a second.
 *
 * <p>Arguments: bootstrap, topic, workers, jobs.
 */
public class Workers {
    static final BitSet taken = new BitSet();
    static final CountDownLatch loaded = new CountDownLatch(1);
    static CountDownLatch joined, left;

    static void work(String bootstrap, String topic) throws InterruptedException {
        Map<String, Object> configs = Map.of("bootstrap.servers", bootstrap, "group.id", topic);
        var worker = new KafkaShareConsumer<>(configs, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        worker.subscribe(List.of(topic));
        // A worker has joined once it has had an empty job.
        while (worker.poll(Duration.ofMillis(100)).isEmpty()) {}
        worker.commitSync();
        joined.countDown();
        loaded.await();
        while (true) {
            var jobs = worker.poll(Duration.ofMillis(100));
            synchronized (taken) {
                for (var job : jobs) {
                    if (job.value() != null && !taken.get((int) job.offset())) {
                        taken.set((int) job.offset());
                        left.countDown();
                    }
                }
            }
        }
    }

    public static void main(String[] args) throws InterruptedException {
        int workers = Integer.parseInt(args[2]), jobs = Integer.parseInt(args[3]);
        joined = new CountDownLatch(workers);
        left = new CountDownLatch(jobs);
        for (int worker = 0; worker < workers; worker++) {
            new Thread(() -> {
                try {
                    work(args[0], args[1]);
                } catch (InterruptedException | RuntimeException failure) {
                    failure.printStackTrace();
                    System.exit(1);
                }
            }).start();
        }
        Map<String, Object> configs = Map.of("bootstrap.servers", args[0]);
        try (var producer = new KafkaProducer<>(configs, new ByteArraySerializer(), new ByteArraySerializer())) {
            while (joined.getCount() > 0) {
                producer.send(new ProducerRecord<>(args[1], null));
                Thread.sleep(100);
            }
            for (int job = 0; job < jobs; job++) {
                producer.send(new ProducerRecord<>(args[1], new byte[100]));
            }
        }
        long started = System.nanoTime();
        loaded.countDown();
        left.await();
        System.out.println(jobs * 1e9 / (System.nanoTime() - started));
        System.exit(0);
    }
}
