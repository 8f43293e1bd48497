import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.StringSerializer;

/** Outstays its transaction's timeout, once before a write and once before the commit, and goes on. */
public class SlowTransaction {
    public static void main(String[] arguments) throws Exception {
        var settings = Map.<String, Object>of(
            "bootstrap.servers", arguments[0], "transactional.id", "slow", "transaction.timeout.ms", 4000);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            producer.initTransactions();
            for (var writesAgain : new boolean[] {true, false}) {
                try {
                    producer.beginTransaction();
                    producer.send(new ProducerRecord<>(arguments[1], "slow")).get();
                    Thread.sleep(7000);
                    if (writesAgain) {
                        producer.send(new ProducerRecord<>(arguments[1], "late")).get();
                    }
                    producer.commitTransaction();
                } catch (KafkaException | ExecutionException refusal) {
                    refusal.printStackTrace();
                    producer.abortTransaction();
                    System.out.println("aborted");
                }
                producer.beginTransaction();
                producer.send(new ProducerRecord<>(arguments[1], "prompt"));
                producer.commitTransaction();
            }
        }
    }
}
