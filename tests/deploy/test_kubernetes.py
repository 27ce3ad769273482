"""The manifests, and the manual's additions to them, against Kubernetes's own schemas."""

import copy
import re
import shutil
import subprocess

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from loadbay.cli.ports import DEFAULT_PORT
from loadbay.config import CONFIG_NAME
from loadbay.config.document import Document
from loadbay.frontends.server.checks import OwnServer
from tests.deploy.dockerfile import ROOT, last, variables
from tests.deploy.proxy import CONFIG

VERSIONS = ["1.32", "1.35"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
MANUAL = (ROOT / "docs/proxy.md").read_text()
[POLICY] = map(yaml.safe_load, re.findall(r"```yaml\n(apiVersion.*?)```", MANUAL, re.DOTALL))
AUTOSCALER = yaml.safe_load((ROOT / "deploy/autoscaling/autoscaler.yaml").read_text())
TEMPLATE = DEPLOYMENT["spec"]["template"]
[CHECK], [SERVER] = TEMPLATE["spec"]["initContainers"], TEMPLATE["spec"]["containers"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    "resource", [DEPLOYMENT, SERVICE, POLICY, AUTOSCALER], ids=lambda resource: resource["kind"]
)
def test_resource_fits_the_schema(resource, version):
    assert validate(resource, version, strict=True) == version


def test_the_schemas_refuse_a_misspelt_key():
    misspelt = copy.deepcopy(DEPLOYMENT)
    misspelt["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["timeoutSecond"] = 1
    with pytest.raises(ValidationError, match="timeoutSecond"):
        validate(misspelt, VERSIONS[-1], strict=True)


def test_the_service_reaches_the_inference_ports_of_several_replicas():
    assert DEPLOYMENT["spec"]["replicas"] > 1
    assert (
        TEMPLATE["metadata"]["labels"]
        == SERVICE["spec"]["selector"]
        == DEPLOYMENT["spec"]["selector"]["matchLabels"]
        == POLICY["spec"]["podSelector"]["matchLabels"]
    )
    numbers = {one["name"]: one["containerPort"] for one in SERVER["ports"]}
    reached = [numbers[port["targetPort"]] for port in SERVICE["spec"]["ports"]]
    assert reached == [DEFAULT_PORT, int(SERVER["args"][SERVER["args"].index("--grpc-port") + 1])]


def test_the_pod_runs_the_command_of_the_image_without_java_and_has_its_key_from_a_secret():
    assert SERVER["args"] == yaml.safe_load(last("standalone", "CMD"))
    assert [(one["name"], *one["valueFrom"]) for one in SERVER["env"]] == [("LOADBAY_KEY", "secretKeyRef")]


def test_the_check_sees_what_the_server_will():
    assert CHECK["args"] == ["loadbay", "check", "--frontend", "loadbay", SERVER["args"][2]]
    assert all(CHECK[key] == SERVER[key] for key in ("image", "resources", "volumeMounts"))


def test_a_stopping_pod_outlasts_its_dns_record_and_its_requests_and_its_threads_fit_its_cpus():
    delay = int(SERVER["lifecycle"]["preStop"]["exec"]["command"][1])
    drain = OwnServer().deployment(Document(ROOT / CONFIG_NAME)).response_timeout
    assert delay > 30  # CoreDNS's records last 30 s.
    assert delay + drain < TEMPLATE["spec"]["terminationGracePeriodSeconds"]
    assert SERVER["resources"]["limits"]["cpu"] == SERVER["resources"]["requests"]["cpu"]


def test_the_pod_is_the_user_of_the_image_and_has_its_folders():
    pod, home = TEMPLATE["spec"], variables("standalone")["HOME"]
    assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == last("standalone", "USER")
    mounts = {mount["name"]: mount["mountPath"] for mount in SERVER["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    assert set(mounts.values()) == {f"{home}/model_store", f"{home}/.cache", "/tmp", "/dev/shm"}


@pytest.fixture(scope="module")
def behind_proxy():
    """What `kubectl apply -k deploy` would send, by kind and name."""
    if not shutil.which("kubectl"):
        pytest.skip(".ci/run installs kubectl.")
    built = subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy"], timeout=60)
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(built)}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_kustomization_fits_the_schemas(behind_proxy, version):
    assert {validate(resource, version, strict=True) for resource in behind_proxy.values()} == {version}


def test_the_proxy_runs_the_tested_config_and_finds_each_replica(behind_proxy):
    pod = behind_proxy["Deployment", "loadbay-proxy"]["spec"]["template"]
    [volume], [container] = pod["spec"]["volumes"], pod["spec"]["containers"]
    assert behind_proxy["ConfigMap", volume["configMap"]["name"]]["data"] == {CONFIG.name: CONFIG.read_text()}
    service = behind_proxy["Service", "loadbay"]["spec"]
    assert service["selector"] == pod["metadata"]["labels"]
    assert [port["targetPort"] for port in service["ports"]] == [port["name"] for port in container["ports"]]

    env = {one["name"]: one.get("value") for one in container["env"]}
    assert all(name in CONFIG.read_text() for name in env.keys() - {"NAMESPACE"})
    assert (env["LOADBAY_FRONTEND"], SERVER["env"][0] in container["env"]) == ("loadbay", True)
    listing = behind_proxy["Service", env["LOADBAY_REPLICAS"].partition(".")[0]]["spec"]
    assert (listing["clusterIP"], listing["selector"]) == ("None", TEMPLATE["metadata"]["labels"])


def test_only_the_proxy_reaches_the_replicas_which_lose_their_readiness_probe(behind_proxy):
    proxy = behind_proxy["Deployment", "loadbay-proxy"]["spec"]["template"]["metadata"]["labels"]
    policy = behind_proxy["NetworkPolicy", "loadbay-replicas"]["spec"]
    assert policy["podSelector"]["matchLabels"] == TEMPLATE["metadata"]["labels"]
    assert policy["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": proxy}}], "ports": [{"port": "inference"}]}
    ]

    [server] = behind_proxy["Deployment", "loadbay"]["spec"]["template"]["spec"]["containers"]
    assert server == {key: value for key, value in SERVER.items() if key != "readinessProbe"}


def test_applying_the_folder_passes_over_the_kustomization():
    read = [path.name for path in (ROOT / "deploy").iterdir() if path.suffix in (".json", ".yaml", ".yml")]
    assert read == ["kubernetes.yaml"]
