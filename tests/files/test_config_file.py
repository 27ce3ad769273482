from loadbay.config.document import Document
from loadbay.config.parsing import read_document
from loadbay.files.watching.config_file import ConfigFile


def test_the_config_that_a_worker_started_with_is_parsed_again_only_once_it_changes(tmp_path):
    path = tmp_path / "model-config.yaml"
    path.write_text("models: {a: {path: a.pt}}\n")
    followed = ConfigFile(Document(path), None, read_document(path))
    assert not followed.read()

    path.write_text("models: {b: {path: b.pt}}\n")
    assert followed.read()
    assert list(followed.document.data["models"]) == ["b"]
