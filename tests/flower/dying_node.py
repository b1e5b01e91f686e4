"""A node that is killed just before its reply to one of a study's messages."""

import os
import signal
import sys

from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower.link import site_service


def main(folder, exchange):
    original, replies = Responder.answer, []

    def answer(*arguments, **keywords):
        replies.append(original(*arguments, **keywords))
        if len(replies) == int(exchange):
            os.kill(os.getpid(), signal.SIGKILL)
        return replies[-1]

    Responder.answer = answer
    site_service.serve(Site(folder), print)


if __name__ == "__main__":
    main(*sys.argv[1:])
