"""`scripts/demo`: serves the pretrained models from one worker, and shows an answer from each."""

from typing import Annotated

import typer

from demo import chat, models, question, release, sample_requests
from demo.servers import heading, own_server, stock_torchserve
from loadbay.cli.display import exit_on_error, out
from loadbay.cli.foreground import until_interrupted
from loadbay.cli.ports import DEFAULT_PORT, Ports
from loadbay.cli.serve import Frontend


def main(
    once: Annotated[bool, typer.Option("--once", help="Stop after showing the answers.")] = False,
    llm: Annotated[
        bool, typer.Option("--llm", help="Serve a chat model on 2 ranks, an embedder and a reranker.")
    ] = False,
    frontend: Annotated[
        Frontend, typer.Option(case_sensitive=False, help="The server. `loadbay` needs no Java.")
    ] = Frontend.TORCHSERVE,
    port: Annotated[int, typer.Option(min=0, max=65533, help="0 takes any free port.")] = DEFAULT_PORT,
) -> None:
    """Serve hub models, TorchScript, an existing archive, a pipeline and a broken model from one worker."""
    client = chat if llm else sample_requests
    start = own_server if frontend is Frontend.LOADBAY else stock_torchserve
    with exit_on_error(), until_interrupted():
        Ports.starting_at(port).available()  # Say that the port is taken before the download, not after it.

        heading("Models")
        folder = (
            question.assemble(models.CACHE / "llm")
            if llm
            else release.with_repository(models.assemble(models.CACHE / "demo"))
        )

        with start(folder, port) as server:
            heading("Answers")
            client.show_answers(server.base)

            if llm:
                heading("An answer from documents")
                question.show_answer(server.base)
            else:
                heading("A release under traffic")
                release.show(server.base)
                heading("A bad canary")
                release.show_bad_canary(server.base)

            heading("Try it")
            client.show_curl_lines(server.base)
            if not once:
                out.print("\nServing until Ctrl-C.")
                server.serve_forever()


typer.run(main)
