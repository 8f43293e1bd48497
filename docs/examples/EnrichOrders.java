// A Kafka Streams job that adds each user's profile to their orders, exactly once.
//
//   java -cp "$KAFKA_HOME/libs/*" EnrichOrders.java localhost:9092 STATE_DIRECTORY
//
// Create both input topics first, with the same number of partitions. `user-profiles` is compacted
// and keyed by user. `orders` may have any keys, and has values like "ann:2 books". The job writes
// to `enriched-orders`.

import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;

public class EnrichOrders {
    public static void main(String[] args) {
        var builder = new StreamsBuilder();
        KTable<String, String> profiles = builder.table("user-profiles", Materialized.as("profiles"));
        builder.<String, String>stream("orders")
                .selectKey((key, order) -> order.split(":")[0])
                .leftJoin(profiles, (order, profile) -> order + " for " + (profile == null ? "a stranger" : profile))
                .to("enriched-orders");

        var config = new Properties();
        config.putAll(Map.of(
                StreamsConfig.APPLICATION_ID_CONFIG, "enrich-orders",
                StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, args[0],
                StreamsConfig.STATE_DIR_CONFIG, args[1],
                StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2,
                StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class,
                StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class,
                // A new instance takes over this long after the last one died.
                StreamsConfig.consumerPrefix("session.timeout.ms"), 6000));

        var streams = new KafkaStreams(builder.build(), config);
        streams.setStateListener((state, before) -> System.out.println(state));
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}
