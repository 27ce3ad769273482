"""A repository of small models, and an archive that follows it."""

import yaml

from tests.support.archives import Archive, eventually

ONES = [[1, 1]]


class Repository(Archive):
    def models(self, **entries):
        """Replaces the config by rename."""
        self.replace("model-config.yaml", yaml.safe_dump({"models": entries}, sort_keys=False).encode())

    def times(self, factor, **keys):
        """The entry of a model that multiplies by `factor`."""
        if not (self.folder / (name := f"times{factor}.pt")).exists():
            self.scaler(name, factor)
        return {"path": name, **keys}


def factor(client, name):
    """What the model multiplies by, or else its answer's status."""
    reply = client.post(name, json=ONES)
    return reply.json()[0][0] if reply.status_code == 200 else reply.status_code


def wait_for_factor(client, name, expected):
    eventually(lambda: factor(client, name) == expected, seconds=20)


def messages(client, name=None):
    """Those of one model's failures, or of the report's own."""
    report = client.get("_status").json()
    return " ".join(one["message"] for one in (report["models"][name] if name else report)["failures"])
