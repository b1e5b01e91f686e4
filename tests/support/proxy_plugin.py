"""Lets proxy.py reach the tests' SuperLink by its name, and nothing else."""

from proxy.http.exception import HttpRequestRejected
from proxy.http.proxy import HttpProxyBasePlugin

from tests.support.stand_ins import HOST


class OnlyTheSuperLink(HttpProxyBasePlugin):
    def before_upstream_connection(self, request):
        if request.host != HOST.encode():
            raise HttpRequestRejected(status_code=403)
        return request

    def resolve_dns(self, host, port):
        return "127.0.0.1", None
