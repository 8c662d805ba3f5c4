import com.fasterxml.jackson.core.type.TypeReference;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.debezium.data.Envelope;
import io.debezium.data.Json;
import io.debezium.data.VariableScaleDecimal;
import io.debezium.time.MicroTime;
import io.debezium.time.MicroTimestamp;
import io.debezium.time.NanoTimestamp;
import org.apache.kafka.common.serialization.IntegerSerializer;
import org.apache.kafka.common.serialization.LongSerializer;
import org.apache.kafka.connect.data.Decimal;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.data.Timestamp;
import org.apache.kafka.connect.json.JsonConverter;

final ObjectMapper mapper = new ObjectMapper();

/** Answers each line of JSON from `JavaProducers` in producers.py with a JSON array of base64 records. */
void main() throws IOException {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
        JsonNode request = mapper.readTree(line);
        IO.println(mapper.writeValueAsString(request.has("key_type") ? serializeKeys(request) : convertRows(request)));
    }
}

List<byte[]> serializeKeys(JsonNode request) {
    boolean isLong = request.get("key_type").asText().equals("Long");
    return request.get("numbers").valueStream()
        .map(number -> isLong
            ? new LongSerializer().serialize("", number.asLong())
            : new IntegerSerializer().serialize("", number.asInt()))
        .toList();
}

List<byte[]> convertRows(JsonNode request) {
    var converter = new JsonConverter();
    converter.configure(mapper.convertValue(request.get("config"), new TypeReference<Map<String, ?>>() {}), false);
    Schema rowSchema = buildSchema(request.get("columns"));
    var source = new Struct(SchemaBuilder.struct().field("table", Schema.STRING_SCHEMA).build()).put("table", "orders");
    var envelope = Envelope.defineSchema().withName("shop.orders.Envelope")
        .withRecord(rowSchema).withSource(source.schema()).build();
    var records = new ArrayList<byte[]>();
    for (JsonNode row : request.get("rows")) {
        var after = (Struct) buildValue(rowSchema, row);
        Struct value = switch (request.get("operation").asText()) {
            case "create" -> envelope.create(after, source, Instant.EPOCH);
            case "update" -> envelope.update(after, after, source, Instant.EPOCH);
            case "delete" -> envelope.delete(after, source, Instant.EPOCH);
            case "truncate" -> envelope.truncate(source, Instant.EPOCH);
            default -> after;
        };
        records.add(converter.fromConnectData("", value.schema(), value));
    }
    return records;
}

/** `type` is a name, an object for a struct, [item type] for an array, or [key type, value type] for a map. */
Schema buildSchema(JsonNode type) {
    if (type.isObject()) {
        SchemaBuilder struct = SchemaBuilder.struct();
        type.forEachEntry((name, fieldType) -> struct.field(name, buildSchema(fieldType)));
        return struct.optional().build();
    }
    if (type.isArray()) {
        Schema first = buildSchema(type.get(0));
        return (type.size() == 1 ? SchemaBuilder.array(first) : SchemaBuilder.map(first, buildSchema(type.get(1))))
            .optional().build();
    }
    SchemaBuilder builder = switch (type.asText()) {
        case "Decimal(0)" -> Decimal.builder(0);
        case "Decimal(2)" -> Decimal.builder(2);
        case "Timestamp" -> Timestamp.builder();
        case "VariableScaleDecimal" -> VariableScaleDecimal.builder();
        case "Date" -> io.debezium.time.Date.builder();
        case "MicroTime" -> MicroTime.builder();
        case "MicroTimestamp" -> MicroTimestamp.builder();
        case "NanoTimestamp" -> NanoTimestamp.builder();
        case "Json" -> Json.builder();
        default -> SchemaBuilder.type(Schema.Type.valueOf(type.asText()));
    };
    return builder.optional().build();
}

/** Decimals are text. Dates and times are ISO 8601 in UTC, or a number that is stored unchanged. */
Object buildValue(Schema schema, JsonNode value) {
    if (value == null || value.isNull()) {
        return null;
    }
    String text = value.asText();
    return switch (schema.name()) {
        case Decimal.LOGICAL_NAME -> new BigDecimal(text);
        case VariableScaleDecimal.LOGICAL_NAME -> VariableScaleDecimal.fromLogical(schema, new BigDecimal(text));
        case Timestamp.LOGICAL_NAME -> value.isNumber() ? new Date(value.asLong()) : Date.from(Instant.parse(text));
        case io.debezium.time.Date.SCHEMA_NAME -> io.debezium.time.Date.toEpochDay(LocalDate.parse(text), null);
        case MicroTime.SCHEMA_NAME -> MicroTime.toMicroOfDay(LocalTime.parse(text), false);
        case MicroTimestamp.SCHEMA_NAME -> MicroTimestamp.toEpochMicros(parseDateTime(text), null);
        case NanoTimestamp.SCHEMA_NAME -> NanoTimestamp.toEpochNanos(parseDateTime(text), null);
        case null, default -> buildPhysicalValue(schema, value);
    };
}

Object buildPhysicalValue(Schema schema, JsonNode value) {
    return switch (schema.type()) {
        case INT32 -> value.asInt();
        case INT64 -> value.asLong();
        case FLOAT64 -> value.asDouble();
        case BOOLEAN -> value.asBoolean();
        case STRING -> value.asText();
        case ARRAY -> value.valueStream().map(item -> buildValue(schema.valueSchema(), item)).toList();
        case MAP -> value.propertyStream().collect(Collectors.toMap(
            entry -> buildValue(schema.keySchema(), mapper.valueToTree(entry.getKey())),
            entry -> buildValue(schema.valueSchema(), entry.getValue())));
        case STRUCT -> {
            var struct = new Struct(schema);
            schema.fields().forEach(field -> struct.put(field, buildValue(field.schema(), value.get(field.name()))));
            yield struct;
        }
        default -> throw new IllegalArgumentException("unsupported type " + schema.type());
    };
}

LocalDateTime parseDateTime(String text) {
    return OffsetDateTime.parse(text).toLocalDateTime();
}
