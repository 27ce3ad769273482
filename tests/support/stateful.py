"""A handler that keeps a sum for each sequence."""

SUMS = """
    import os, pathlib, time

    sums, left, streams = {}, {}, set()

    def one(index, row, context):
        key, request = context.get_sequence_id(index), context.get_request_id(index)
        if request in left:
            assert not row
            left[request] -= 1
            return f"{sums.get(key)};"
        order = bytes(row["body"]).decode()
        left[request] = 0
        context.set_response_header(index, "X-Pid", str(os.getpid()))
        context.set_response_header(index, "X-Rows", str(len(context.request_ids)))
        if key:
            context.set_response_header(index, context.header_key_sequence_id, key)
        if context.get_request_header(index, context.header_key_sequence_start):
            sums[key] = 0
        if order == "end":
            context.set_response_header(index, context.header_key_sequence_end, key)
        elif order == "exit":
            os._exit(3)
        elif order.startswith("repeat"):
            left[request] = int(order.split()[1])
            streams.add(request)
        elif order.startswith("/"):
            pathlib.Path(order + ".reached").touch()
            while not os.path.exists(order):
                time.sleep(0.01)
        else:
            sums[key] = sums.get(key, 0) + int(order)
        return f"{sums.get(key)};"

    def handle(rows, context):
        if rows is None:
            return None
        answers = [one(index, row, context) for index, row in enumerate(rows)]
        if context.model_yaml_config.get("continuousBatching"):
            context.stopping_criteria = [
                lambda _, request=request: left[request] == 0 if request in streams else None
                for request in context.request_ids.values()
            ]
        return answers
"""
ID, START = "ts_request_sequence_id", "ts_request_sequence_start"
