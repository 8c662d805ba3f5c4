import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** Arguments: brokers, topic, then one message for each codec. Each is followed by a tombstone. */
public class Produce {
    public static void main(String[] args) throws Exception {
        String[] codecs = {"none", "gzip", "snappy", "lz4", "zstd"};
        for (int i = 0; i < codecs.length; i++) {
            Map<String, Object> config = Map.of("bootstrap.servers", args[0], "compression.type", codecs[i]);
            try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer())) {
                producer.send(new ProducerRecord<>(args[1], "key", args[2 + i])).get();
                producer.send(new ProducerRecord<>(args[1], "key", null)).get();
            }
        }
    }
}
