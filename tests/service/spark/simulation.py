"""The job with pyspark's in-memory state in place of a JVM, and the service to compare it with."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from operator import itemgetter

import pyarrow as pa
from pyspark.sql import Row
from pyspark.sql.streaming.tws_tester import TwsTester

from liquid_service.published.directory import ModelDirectory, compute_key_digest
from liquid_service.spark import SparkSettings
from liquid_service.spark.events import KafkaRecord
from liquid_service.spark.operators import JobConfiguration, KeyProcessor, decode_batches
from tests.service.keyed.tenants import KeyedHarness
from tests.service.processor_harness import START_TIMESTAMP
from tests.service.tenant_events import export_models, read_published_models

FIELDS = {"key_field": "tenant", "label_field": "label"}
ARROW_BATCH_ROWS = 50


def get_probabilities(prediction):
    return dict(zip(prediction["labels"], prediction["probabilities"], strict=True))


class SimulatedJob:
    """`predictions` are in the order of their offsets."""

    def __init__(self, directory, **overrides):
        job_settings = SparkSettings(publish_to=str(directory), **FIELDS | overrides)
        self.configuration = JobConfiguration.from_settings(job_settings)
        self.directory = ModelDirectory(str(directory))
        self.tester = TwsTester(KeyProcessor(self.configuration))
        self.predictions = []
        self.dead_letters = []
        self.next_offsets = Counter()

    def send_events(self, values, record_key=None):
        """Process one micro-batch, with a record on the topic `events` for each value."""
        return self.send_records([("events", value, 0) for value in values], record_key)

    def send_records(self, records, record_key=None):
        """Process one micro-batch of (topic, value, seconds). The shuffle reverses the order of each key's rows."""
        kafka_rows = []
        for topic, value, seconds in records:
            data = value if isinstance(value, bytes | None) else json.dumps(value).encode()
            timestamp = round(1000 * (START_TIMESTAMP + seconds))
            kafka_rows.append(KafkaRecord(topic, 0, self.next_offsets[topic], timestamp, record_key, data)._asdict())
            self.next_offsets[topic] += 1
        rows_by_key = defaultdict(list)
        for batch in decode_batches(self.configuration, pa.Table.from_pylist(kafka_rows).to_batches(ARROW_BATCH_ROWS)):
            for row in batch.to_pylist():
                rows_by_key[row["key"]].insert(0, Row(**row))
        for key, rows in rows_by_key.items():
            for output in self.tester.test(key, rows):
                self._collect_output(output)
        self.predictions.sort(key=itemgetter("offset"))
        return self

    def send_micro_batches(self, records, boundaries):
        for start, stop in pairwise([0, *sorted(boundaries), len(records)]):
            self.send_records(records[start:stop])
        return self

    def _collect_output(self, output):
        if output.dead_letter:
            self.dead_letters.append(output.dead_letter | {"key": output.key})
        else:
            self.predictions.append(json.loads(output.prediction))

    def list_probabilities(self):
        return list(map(get_probabilities, self.predictions))

    def read_models(self):
        return read_published_models(self.directory)


class ServicePerKey:
    """The record processors of one keyed service for each tenant, each of which reads only that tenant's records."""

    def __init__(self, directory, tenants, **settings):
        self._harnesses = {
            tenant: KeyedHarness(directory / f"service-{index}", **settings) for index, tenant in enumerate(tenants)
        }

    def send_records(self, records):
        for tenant, harness in self._harnesses.items():
            harness.send_records([(topic, value, time) for topic, value, time in records if value["tenant"] == tenant])
        return self

    def export_models(self):
        models = {}
        for harness in self._harnesses.values():
            models |= export_models(harness.state.model.models.classifier)
        return models

    def list_versions(self):
        return {
            compute_key_digest(str(tenant)): harness.state.model.rows_learned
            for tenant, harness in self._harnesses.items()
        }

    def get_probabilities_by_id(self):
        return {
            prediction.id: dict(zip(prediction.labels, prediction.probabilities, strict=True))
            for harness in self._harnesses.values()
            for prediction in harness.predictions
        }
