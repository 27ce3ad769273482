"""An existing TorchServe handler, for scripts/migration-demo. It says which version answered."""


def handle(rows, context):
    version = context.manifest["model"]["modelVersion"]
    return rows and [{"greeting": f"Hello, {row['body']['name']}", "version": version} for row in rows]
