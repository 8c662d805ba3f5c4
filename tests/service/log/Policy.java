import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** A managed broker's topic policy: max.message.bytes is at most 8 MiB, and segment.* cannot be set. */
public class Policy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        if (request.topic().startsWith("__")) return;
        request.configs().forEach((name, value) -> {
            if (name.startsWith("segment.") || name.equals("max.message.bytes") && Integer.parseInt(value) > 8 << 20)
                throw new PolicyViolationException(name + " is not allowed");
        });
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
