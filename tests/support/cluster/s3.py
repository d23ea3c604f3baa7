"""SeaweedFS as an S3 store, and a count of what a client fetches from it."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from aiobotocore.httpsession import AIOHTTPSession
from s3fs import S3FileSystem

from tests.support.cluster.daemons import CONDA, Daemon
from tests.support.ranks import free_port

BUCKET = "runs"
_KEY = _SECRET = "test"


class SeaweedFS:
    def __init__(self, folder):
        self.folder, ports = folder, set()
        while len(ports) < 8:
            ports.add(free_port())
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, ports, strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Also after a kill, with what it had stored. The caller must have set `environment`."""
        user = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        settings = self._ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            "s3.config": "users.json",
        }
        command = [CONDA / "bin/weed", "server", "-filer", "-s3", *(f"-{k}={v}" for k, v in settings.items())]
        self.daemon = Daemon(command, self.folder / "weed.log", {"HOME": str(self.folder)})
        self.daemon.wait_until(self._stores)
        assert self.daemon.listening() == {"127.0.0.1"}

    def _stores(self):
        try:
            (client := self.client()).makedirs(BUCKET, exist_ok=True)
            client.pipe_file(f"{BUCKET}/ready", bytes(2**16))
            return len(client.cat_file(f"{BUCKET}/ready")) == 2**16
        except Exception:
            return False

    def client(self):
        """Another job's view of the store."""
        return S3FileSystem(skip_instance_cache=True, use_listings_cache=False)

    def names(self, url):
        """What holds any object, directly under that folder."""
        start = url.removeprefix("s3://") + "/"
        return sorted({key.removeprefix(start).partition("/")[0] for key in self.client().find(url)})


@contextmanager
def traffic(before=lambda request: None):
    """Counts this process's HTTP requests to the store, and the bytes of the answers' bodies."""
    count, send = SimpleNamespace(requests=0, bytes=0), AIOHTTPSession.send

    async def counting(session, request):
        before(request)
        response = await send(session, request)
        count.requests += 1
        count.bytes += 0 if request.method == "HEAD" else int(response.headers.get("content-length", 0))
        return response

    with patch.object(AIOHTTPSession, "send", counting):
        yield count
