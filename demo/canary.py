"""A release with a bug that no load can find: it expects a field that today's clients do not send."""

from loadbay import Model, Request


class Scorer(Model):
    def preprocess(self, request: Request):
        return super().preprocess(Request(request.json()["features"]))
