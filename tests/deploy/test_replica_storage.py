import yaml

from tests.processes import REPOSITORY_ROOT


def load_workload_spec(filename):
    return next(yaml.safe_load_all((REPOSITORY_ROOT / "deploy/kubernetes" / filename).read_text()))["spec"]


def test_replica_can_store_the_same_encoder_weights_as_the_trainer():
    (replica_volume,) = load_workload_spec("replicas.yaml")["template"]["spec"]["volumes"]
    (trainer_claim,) = load_workload_spec("trainer.yaml")["volumeClaimTemplates"]
    assert replica_volume["emptyDir"]["sizeLimit"] == trainer_claim["spec"]["resources"]["requests"]["storage"]
