import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.quota.ClientQuotaAlteration;
import org.apache.kafka.common.quota.ClientQuotaEntity;

/** Limits the service's producers on the broker at args[0] to args[1] bytes per second. */
void main(String[] args) throws Exception {
    try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", args[0]))) {
        var client = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, "liquid-stream"));
        var limit = new ClientQuotaAlteration.Op("producer_byte_rate", Double.valueOf(args[1]));
        admin.alterClientQuotas(List.of(new ClientQuotaAlteration(client, List.of(limit)))).all().get();
    }
}
