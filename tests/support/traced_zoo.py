"""Models that log, print, fail and call each other."""

from textwrap import dedent

CONFIG = """
    models:
      inner: {class: "talkers:Inner", isolate: true}
      near: {class: "talkers:Near"}
      outer: {class: "talkers:Outer", uses: [inner]}
      apart: {class: "talkers:Outer", uses: [near], isolate: true}
      slow: {class: "talkers:Near", timeout: 0.3}
      old: {handler: old.py}
"""
TALKERS = """
    import logging, os, sys, time
    from loadbay import Model, Response

    class Near(Model):
        def preprocess(self, request):
            word = request.body.decode()
            logging.getLogger("library").warning("read %s", word)
            return word

        def inference(self, words):
            logging.warning("running %d", len(words))
            if "fail" in words:
                raise KeyError("private words")
            if "hang" in words:
                time.sleep(1)
            return words

        def postprocess(self, word):
            if word == "stream":
                return iter(["one", "two"])
            if word == "modules":
                return [name for name in sys.modules if name.startswith("opentelemetry")]
            return Response(word, headers={"x-request-id": "its own"})

    class Inner(Near):
        def inference(self, words):
            print("printed", *words)
            os.write(2, f"native {words[0]}\\n".encode())
            return super().inference(words)

    class Outer(Model):
        def preprocess(self, request):
            return request.body

        def inference(self, bodies):
            [peer] = self.uses.values()
            return peer.predict(bodies)
"""
OLD = """
    def handle(rows, context):
        if rows:
            print("handled", context.get_request_header(0, "X-Request-ID"))
            context.metrics.add_counter("Handled", 1)
        return rows and ["done" for _ in rows]
"""


def write_zoo(folder):
    folder.mkdir(exist_ok=True)
    for name, text in {"model-config.yaml": CONFIG, "talkers.py": TALKERS, "old.py": OLD}.items():
        (folder / name).write_text(dedent(text))
    return folder
