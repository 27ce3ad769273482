"""The manifests, and the manual's additions to them, against Kubernetes's own schemas."""

import copy
import re
import shutil
import subprocess

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from tests.deploy.dockerfile import ROOT, last, variables
from tests.deploy.proxy import CONFIG

VERSIONS = ["1.32", "1.35"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
MANUAL = (ROOT / "docs/replicas.md").read_text()
[POLICY] = map(yaml.safe_load, re.findall(r"```yaml\n(apiVersion.*?)```", MANUAL, re.DOTALL))
TEMPLATE = DEPLOYMENT["spec"]["template"]
[CHECK], [SERVER] = TEMPLATE["spec"]["initContainers"], TEMPLATE["spec"]["containers"]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("resource", [DEPLOYMENT, SERVICE, POLICY], ids=lambda resource: resource["kind"])
def test_resource_fits_the_schema(resource, version):
    assert validate(resource, version, strict=True) == version


def test_the_schemas_refuse_a_misspelt_key():
    misspelt = copy.deepcopy(DEPLOYMENT)
    misspelt["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["timeoutSecond"] = 1
    with pytest.raises(ValidationError, match="timeoutSecond"):
        validate(misspelt, VERSIONS[-1], strict=True)


def test_the_service_reaches_the_inference_port_of_several_replicas():
    assert DEPLOYMENT["spec"]["replicas"] > 1
    assert (
        TEMPLATE["metadata"]["labels"]
        == SERVICE["spec"]["selector"]
        == DEPLOYMENT["spec"]["selector"]["matchLabels"]
        == POLICY["spec"]["podSelector"]["matchLabels"]
    )
    [port], numbers = SERVICE["spec"]["ports"], {one["name"]: one["containerPort"] for one in SERVER["ports"]}
    assert variables("server")["TS_INFERENCE_ADDRESS"] == f"http://0.0.0.0:{numbers[port['targetPort']]}"


def test_both_probes_are_the_health_check_of_the_image():
    for probe in ("startupProbe", "readinessProbe"):
        assert SERVER[probe]["exec"]["command"] == yaml.safe_load(
            last("server", "HEALTHCHECK").split("CMD")[1]
        )


def test_the_check_sees_what_the_server_will():
    assert CHECK["args"] == ["loadbay", "check", f"model_store/{SERVER['args'][1]}"]
    assert all(CHECK[key] == SERVER[key] for key in ("image", "resources", "volumeMounts"))


def test_a_stopping_pod_outlasts_its_dns_record_and_its_threads_fit_its_cpus():
    drain = int(SERVER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert 30 < drain < TEMPLATE["spec"]["terminationGracePeriodSeconds"]  # CoreDNS's records last 30 s.
    assert SERVER["resources"]["limits"]["cpu"] == SERVER["resources"]["requests"]["cpu"]


def test_the_pod_is_the_user_of_the_image_and_has_its_folders():
    pod, home = TEMPLATE["spec"], variables("server")["HOME"]
    assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == last("server", "USER")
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
    assert behind_proxy["Service", "loadbay"]["spec"]["selector"] == pod["metadata"]["labels"]

    env = {one["name"]: one.get("value") for one in container["env"]}
    assert all(name in CONFIG.read_text() for name in env.keys() - {"NAMESPACE"})
    listing = behind_proxy["Service", env["LOADBAY_REPLICAS"].partition(".")[0]]["spec"]
    assert (listing["clusterIP"], listing["selector"]) == ("None", TEMPLATE["metadata"]["labels"])


def test_only_the_proxy_reaches_the_replicas_which_take_no_key(behind_proxy):
    proxy = behind_proxy["Deployment", "loadbay-proxy"]["spec"]["template"]["metadata"]["labels"]
    policy = behind_proxy["NetworkPolicy", "loadbay-replicas"]["spec"]
    assert policy["podSelector"]["matchLabels"] == TEMPLATE["metadata"]["labels"]
    assert policy["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": proxy}}], "ports": [{"port": "inference"}]}
    ]

    [server] = behind_proxy["Deployment", "loadbay"]["spec"]["template"]["spec"]["containers"]
    expected = SERVER | {"env": [{"name": "TS_DISABLE_TOKEN_AUTHORIZATION", "value": "true"}]}
    del expected["readinessProbe"]
    assert server == expected


def test_applying_the_folder_without_the_kustomization_leaves_keys_on():
    read = [path.name for path in (ROOT / "deploy").iterdir() if path.suffix in (".json", ".yaml", ".yml")]
    assert (read, "env" in SERVER) == (["kubernetes.yaml"], False)
