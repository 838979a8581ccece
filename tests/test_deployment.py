"""The files in configs/ fit KubeRay's schemas, Ray Serve's and our own. Nothing here builds an image or runs a pod."""

import json
import lzma
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator
from viking_ray.serve.gateway import environment

from viking_ray import __version__
from viking_ray.cli import main
from viking_ray.config import Config, load_config

CHECKOUT = Path(__file__).parent.parent
DOCKERFILE, SERVE, SERVICE, JOB = (
    (CHECKOUT / "configs" / name).read_text()
    for name in ("Dockerfile", "serve.yaml", "kuberay/rayservice.yaml", "kuberay/rayjob.yaml")
)
SILENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def closed(schema):
    """Kubernetes knows no field that a schema does not list. JSON Schema must be told so."""
    return schema | {"additionalProperties": False} if "properties" in schema else schema


SCHEMAS = json.loads(lzma.decompress((CHECKOUT / "tests/kuberay/schemas.json.xz").read_bytes()), object_hook=closed)


def resource(text):
    return list(yaml.safe_load_all(text))[-1]


def faults(text):
    manifest = resource(text)
    assert manifest["apiVersion"] == "ray.io/v1"
    return [error.message for error in Draft4Validator(SCHEMAS[manifest["kind"]]).iter_errors(manifest)]


def cluster_of(text):
    spec = resource(text)["spec"]
    return spec.get("rayClusterConfig") or spec["rayClusterSpec"]


def with_rules(text, rules):
    spec = (manifest := resource(text))["spec"]
    (spec.get("rayClusterConfig") or spec["rayClusterSpec"])["networkPolicy"] = {"head": {"ingressRules": rules}}
    return yaml.dump(manifest)


def pods(text):
    """Each pod's spec, its container, and that one's variables."""
    cluster = cluster_of(text)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = (pod := group["template"]["spec"])["containers"]
        yield pod, container, {variable["name"]: variable["value"] for variable in container["env"]}


manifests = pytest.mark.parametrize("text", [SERVICE, JOB], ids=["service", "job"])


@manifests
def test_a_manifest_fits_the_schema_of_kuberay(text):
    assert faults(text) == []


@manifests
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("authOptions:", "authOption:", "'authOption' was unexpected"),
        ("secretRef:", "secretref:", "'secretref' was unexpected"),
        ("mode: token", "mode: tokens", "'tokens' is not one of"),
        ('value: "0"', "value: 0", "0 is not of type 'string'"),
        ("memory: 16Gi", "memory: 16GB", "'16GB' does not match"),
        ("- groupName:", "- priority:", "'groupName' is a required property"),
    ],
)
def test_a_typo_does_not(text, right, wrong, complaint):
    assert complaint in " ".join(faults(text.replace(right, wrong)))


@manifests
def test_pods_are_guarded_and_call_nobody(text):
    cluster = cluster_of(text)
    assert (cluster["authOptions"], cluster["rayVersion"]) == (
        {"mode": "token", "secretName": "viking-ray-token"},
        version("ray"),
    )
    for pod, container, variables in pods(text):
        assert SILENT.items() <= variables.items()
        assert container["envFrom"] == [{"secretRef": {"name": "viking-ray"}}]
        assert not [name for name in variables if re.search("KEY|TOKEN|SECRET", name)]
        assert f"\nUSER {pod['securityContext']['runAsUser']}\n" in DOCKERFILE
        assert f" -t {container['image']} " in DOCKERFILE and __version__ in container["image"]


@pytest.mark.parametrize(("text", "public"), [(SERVICE, {1933}), (JOB, set())], ids=["service", "job"])
def test_a_network_policy_admits_strangers_to_our_port_alone(text, public):
    policy, cluster = list(yaml.safe_load_all(text))[-2], cluster_of(text)
    own, rules = policy["spec"]["podSelector"], policy["spec"]["ingress"]
    assert (policy["apiVersion"], policy["kind"]) == ("networking.k8s.io/v1", "NetworkPolicy")
    assert policy["spec"] == {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules}
    # KubeRay's schema embeds that of Kubernetes for such rules.
    assert faults(with_rules(text, rules)) == [] != faults(with_rules(text, [{"form": []}]))
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert own["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()
    outside = [rule for rule in rules if rule != {"from": [{"podSelector": own}]}]
    assert len(outside) == len(rules) - 1
    assert {port["port"] for rule in outside if "from" not in rule for port in rule["ports"]} == public
    assert [rule["ports"] for rule in outside if "from" in rule] == [[{"port": 8265}]]


@manifests
def test_plaintext_is_kept_in_memory(text):
    cluster = cluster_of(text)
    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    for group, (pod, container, variables) in zip(groups, pods(text), strict=True):
        (name,) = (each["name"] for each in pod["volumes"] if each.get("emptyDir", {}).get("medium") == "Memory")
        assert {"name": name, "mountPath": (folder := variables["VIKING_RAY_SCRATCH_DIR"])} in container["volumeMounts"]
        assert Path(group["rayStartParams"]["object-spilling-directory"]).is_relative_to(folder)


@pytest.mark.parametrize("text", [SERVE, resource(SERVICE)["spec"]["serveConfigV2"]], ids=["serve", "service"])
def test_a_serve_config_fits_serve_and_us(text):
    from ray.serve.schema import ServeDeploySchema

    given = yaml.safe_load(text)
    parsed = ServeDeploySchema.model_validate(given)
    assert parsed.model_dump(mode="json", exclude_unset=True) == given  # Serve drops a key that it does not know.
    (application,) = parsed.applications
    assert callable(pkgutil.resolve_name(application.import_path))
    config = Config(**application.args)
    assert (config.host, config.port) == (parsed.http_options.host, parsed.http_options.port)


def test_the_pods_of_the_service_are_set_up_for_serve():
    config = Config(**yaml.safe_load(resource(SERVICE)["spec"]["serveConfigV2"])["applications"][0]["args"])
    # A pod has its ports and its /tmp to itself, so Serve's defaults for those will do.
    needed = {n: value for n, value in environment(config, "/own").items() if "_PORT" not in n and "/own" not in value}
    for pod, container, variables in pods(SERVICE):
        assert {"name": "serve", "containerPort": config.port} in container["ports"]
        assert needed.items() <= variables.items()
        assert float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]


def test_the_job_is_a_command_of_ours_with_gpus_for_its_models(tmp_path):
    files, _, job = yaml.safe_load_all(JOB)
    for name, content in files["data"].items():
        (tmp_path / name).write_text(content)
    program, command, *arguments = shlex.split(job["spec"]["entrypoint"].replace("/job/", f"{tmp_path}/"))
    options = main.commands[command].make_context(program, arguments).params
    config = load_config(options["file"])
    assert Path(options["manifest"]).is_file() and options["report"].startswith("s3://")
    *_, (_, worker, _) = pods(JOB)
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == config.vision.workers + config.llm.gpus


def test_the_image_is_given_the_whole_package():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needed = {*project["tool"]["setuptools"]["package-dir"].values(), project["project"]["readme"]}
    needed |= {*project["project"]["license-files"], "pyproject.toml", "constraints.txt"}
    assert set(re.findall("^!(.*)", (CHECKOUT / "configs/Dockerfile.dockerignore").read_text(), re.M)) == needed
    extras = set(re.findall("[a-z][a-z0-9]*", re.search(r'"\.\[(.*)\]"', DOCKERFILE)[1]))
    assert extras == project["project"]["optional-dependencies"].keys() - {"bench", "dev"}


def test_the_step_that_bakes_in_the_weights_runs():
    subprocess.run([sys.executable, "-c", re.search('RUN python -c "(.*)"', DOCKERFILE)[1]], check=True)
