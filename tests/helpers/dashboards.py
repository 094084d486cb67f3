"""Driving a dashboard widget from Python, without a browser."""


def send_action(view, action, **args):
    """Send the message that the browser would, and return Python's replies."""
    replies = []
    view.send = lambda message, buffers=None: replies.append(message)
    view._handle_custom_msg({"action": action, "args": args, "id": 1, "viewer": "a"}, [])
    return replies


def get_table_ids(view):
    return [row[0] for row in view.table["rows"]]


def get_statistics(view):
    return {statistic["name"]: statistic["text"] for statistic in view.summary["stats"]}


def find_series(view, name):
    return next(s for lane in view.lanes for s in lane["series"] if s["name"] == name)
