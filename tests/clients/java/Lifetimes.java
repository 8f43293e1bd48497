// Sends a tombstone and each kind of marker with Java's producer, to one topic per codec.
// Prints what Java's consumer then gets, as "topic offset key value header-count".

import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

public class Lifetimes {
    public static void main(String[] args) throws Exception {
        for (String codec : List.of(args).subList(1, args.length)) {
            produce(args[0], codec);
            consume(args[0], codec);
        }
    }

    static void produce(String address, String codec) throws Exception {
        Map<String, Object> config = Map.of("bootstrap.servers", address, "compression.type", codec, "linger.ms", 100);
        try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer())) {
            producer.send(new ProducerRecord<>(codec, "old", "purged"));
            var start = producer.send(new ProducerRecord<>(codec, "kept", "first")).get();
            var records = List.of(
                    new ProducerRecord<>(codec, "ann", "superseded"),
                    new ProducerRecord<>(codec, "bob", "deleted"),
                    new ProducerRecord<>(codec, "cat", "one too many"),
                    new ProducerRecord<>(codec, "dan", "before its tombstone"),
                    marked(codec, "ann", "whittle.purge.key.before", "self"),
                    marked(codec, "cat", "whittle.purge.key.keep", "1"),
                    new ProducerRecord<String, String>(codec, "dan", null),
                    marked(codec, "all", "whittle.purge.before", start.toString()),
                    marked(codec, "command", "whittle.delete", "3,self"));
            for (var sent : records.stream().map(producer::send).toList()) {
                sent.get();
            }
        }
    }

    static ProducerRecord<String, String> marked(String topic, String key, String header, String value) {
        var record = new ProducerRecord<>(topic, key, "carrier");
        record.headers().add(header, value.getBytes(StandardCharsets.UTF_8));
        return record;
    }

    static void consume(String address, String topic) {
        Map<String, Object> config = Map.of("bootstrap.servers", address, "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
            var partition = new TopicPartition(topic, 0);
            consumer.assign(List.of(partition));
            long end = consumer.endOffsets(List.of(partition)).get(partition);
            while (consumer.position(partition) < end) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    int headers = record.headers().toArray().length;
                    System.out.printf("%s %d %s %s %d%n", topic, record.offset(), record.key(), record.value(), headers);
                }
            }
        }
    }
}
