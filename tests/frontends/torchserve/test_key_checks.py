import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from loadbay.frontends.torchserve.key_checks import check_frontend
from tests.support.configs import inspect

MODELS = "models:\n  a: {path: a.pt}\n"


@pytest.mark.parametrize(
    ("line", "severity", "says"),
    [
        ('maxWorkers: "2"', "error", "should be a whole number"),
        ("batchSize: true", "error", "should be a whole number"),
        ("responseTimeout: 3000000000", "error", "to 2147483647"),
        ("deviceType: cuda", "error", "cpu or gpu"),
        ("deviceIds: [0, '1']", "error", "list of whole numbers"),
        ("torchrun: {nproc-per-node: 0}", "error", "from 1"),
        ("torchrun: {nproc_per_node: 2}", "warning", "Did you mean `nproc-per-node`?"),
        ("minWorkers: 2", "warning", "Add `maxWorkers: 2`"),
        ("minWorkers: 2\nmaxWorkers: 1", "error", "more than"),
        ("asyncCommunication: true", "error", "heap"),
        ("parallelLevel: 2\ntorchrun: {nproc-per-node: 4}", "error", "disagree"),
        ("batch_size: 8", "warning", "Did you mean `batchSize`?"),
        ("laodbay: {}", "warning", "Did you mean `loadbay`?"),
        ("on_failure: exit", "warning", "under `loadbay`"),
    ],
)
def test_mistake_in_torchserves_keys_is_reported_and_stops_no_model(archive, line, severity, says):
    archive.scaler("a.pt")
    archive.config(f"{MODELS}{line}\nhandler: {{mine: 1}}\n")
    findings = inspect(archive.folder)
    [failure] = [failure for failure in findings.failures if failure.kind == "config_invalid"]
    assert (failure.severity, failure.where, findings.blocking) == (severity, "model-config.yaml:3", ())
    assert says in failure.message


PROBE = """
import java.io.File;
import org.pytorch.serve.archive.model.ModelConfig;
import org.pytorch.serve.archive.utils.ArchiveUtils;

public class Probe {
    public static void main(String[] files) {
        for (String file : files) {
            boolean read = false;
            try {
                read = ModelConfig.build(ArchiveUtils.readYamlFile(new File(file))).getBatchSize() == 8;
            } catch (Exception refused) {}
            System.out.println("read=" + read);
        }
    }
}
"""


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_we_refuse_the_same_yaml_as_the_real_frontend(archive):
    aliases = [f"a: &a [1]\nb: [{'*a, ' * count}]" for count in (50, 51)]
    endings = [*aliases, r'a: "x\/y"', r'a: "x\\/y"', "a: ._", "1: x", "on: x", f"a: {'[' * 31}{']' * 31}"]
    texts = [f"batchSize: 8\n{ending}" for ending in endings]
    texts += ["# nothing", "---", "\ufeffbatchSize: 8\r\n", "batchSize: '8'", "batchSize: 8.0"]
    files = [archive.write(f"{number}.yaml", text.encode()) for number, text in enumerate(texts)]
    jar = Path(find_spec("ts").origin).parent / "frontend/model-server.jar"
    command = ["java", "-cp", jar, archive.write("Probe.java", PROBE), *files]
    printed = subprocess.run(command, cwd=archive.folder, capture_output=True, text=True, check=True).stdout
    theirs = [line == "read=true" for line in printed.splitlines() if line.startswith("read=")]
    assert [
        not list(check_frontend(inspect(archive.folder, file.name).config.document)) for file in files
    ] == theirs
    assert sum(theirs) == 4
