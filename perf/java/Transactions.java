import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Commits one record at a time, to warm up and then for as long again, and prints the transactions a second.
 *
 * <p>Arguments: bootstrap, topic, seconds.
 */
public class Transactions {
    public static void main(String[] args) {
        Map<String, Object> configs = Map.of("bootstrap.servers", args[0], "transactional.id", args[1], "linger.ms", 0);
        double seconds = Double.parseDouble(args[2]);
        try (var producer = new KafkaProducer<>(configs, new ByteArraySerializer(), new ByteArraySerializer())) {
            producer.initTransactions();
            int count = 0;
            for (int run = 0; run < 2; run++) {
                long started = System.nanoTime();
                for (count = 0; System.nanoTime() - started < seconds * 1e9; count++) {
                    producer.beginTransaction();
                    producer.send(new ProducerRecord<>(args[1], new byte[100]));
                    producer.commitTransaction();
                }
            }
            System.out.println(count / seconds);
        }
    }
}
