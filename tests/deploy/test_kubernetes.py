from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy.deployment_files import IMAGE_ENVIRONMENT
from tests.processes import REPOSITORY_ROOT, require_program, run_command


@pytest.fixture(scope="module")
def manifests():
    return list(
        yaml.safe_load_all(run_command(require_program("kubectl"), "kustomize", REPOSITORY_ROOT / "deploy/kubernetes"))
    )


def filter_by_kind(manifests, *kinds):
    return [manifest for manifest in manifests if manifest["kind"] in kinds]


def get_selected_kinds(manifests, selector):
    """Return the kinds of the workloads whose pod labels match `selector`."""
    return {
        workload["kind"]
        for workload in filter_by_kind(manifests, "Deployment", "StatefulSet")
        if selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()
    }


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_manifests_pass_strict_schema_validation(manifests, version):
    assert len(manifests) == 8
    for manifest in manifests:
        kubernetes_validate.validate(manifest, version, strict=True)


@pytest.mark.parametrize(("kind", "role"), [("StatefulSet", "trainer"), ("Deployment", "replica")])
def test_pods_are_hardened_and_their_settings_load(manifests, load_settings, kind, role):
    [workload] = filter_by_kind(manifests, kind)
    [config] = filter_by_kind(manifests, "ConfigMap")
    pod = workload["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["envFrom"] == [{"configMapRef": {"name": config["metadata"]["name"]}}]
    environment = (
        IMAGE_ENVIRONMENT | config["data"] | {item["name"]: item["value"] for item in container.get("env", [])}
    )
    settings = load_settings(environment)
    assert (settings.role, settings.is_anonymous_allowed) == (role, False)
    assert container["ports"] == [{"name": "http", "containerPort": settings.port}]

    assert pod["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    assert set(container["resources"]["limits"]) == set(container["resources"]["requests"]) == {"cpu", "memory"}
    probes = [container[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "liveness", "readiness")]
    assert probes == ["/healthz", "/healthz", "/readyz"]

    volume_templates = [template["metadata"] for template in workload["spec"].get("volumeClaimTemplates", [])]
    mounts = container["volumeMounts"]
    assert {mount["name"] for mount in mounts} == {volume["name"] for volume in pod["volumes"] + volume_templates}
    for name in ("LIQUID_STATE_DIR", "LIQUID_SECRETS_DIR"):
        assert any(Path(environment[name]).is_relative_to(mount["mountPath"]) for mount in mounts), name


def test_services_and_autoscaler_select_the_expected_pods(manifests):
    selected_kinds = {
        service["metadata"]["name"]: get_selected_kinds(manifests, service["spec"]["selector"])
        for service in filter_by_kind(manifests, "Service")
    }
    assert selected_kinds == {"liquid-stream": {"Deployment"}, "liquid-stream-pods": {"Deployment", "StatefulSet"}}
    [autoscaler] = filter_by_kind(manifests, "HorizontalPodAutoscaler")
    [deployment] = filter_by_kind(manifests, "Deployment")
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"], "kubectl apply would reset the autoscaler's replica count"
    assert filter_by_kind(manifests, "StatefulSet")[0]["spec"]["replicas"] == 2
    assert not filter_by_kind(manifests, "Secret")
