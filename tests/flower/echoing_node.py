"""A node whose reply to any message is that message backwards."""

import sys

from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower.link import site_service

if __name__ == "__main__":
    Responder.answer = lambda self, data, run_id: data[::-1]
    site_service.serve(Site(sys.argv[1]), print)
