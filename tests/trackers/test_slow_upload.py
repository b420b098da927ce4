"""W&B's real client, online against a slow stand-in for its server."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from reading.folders import copy_run

from harness import edit_json, toolkit

PATIENCE_SECONDS, SECONDS_FOR_A_REQUEST = 20, 5
RUN = {"id": "1", "name": "run", "displayName": "run", "project": {"name": "p", "entity": {"name": "e"}}}
ANSWERS = {
    "upsertBucket": {"upsertBucket": {"bucket": RUN, "inserted": True}},
    "createRunFiles": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}},
    "viewer": {"viewer": {"id": "1", "entity": "e", "username": "e", "flags": "{}", "teams": {"edges": []}}},
}


class SlowServer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        data = next((answer for word, answer in ANSWERS.items() if word in body), {})
        if rows := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
            self.server.requests += 1
            time.sleep(SECONDS_FOR_A_REQUEST)
            self.server.steps += [json.loads(row)["step"] for row in rows["content"]]
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *arguments):
        pass


@pytest.mark.long
def test_an_upload_that_makes_progress_may_take_longer_than_the_wait(reference, tmp_path):
    run = copy_run(reference, tmp_path / "run")
    edit_json(run / "hparams.json", lambda config: config["wandb"].update(wait=PATIENCE_SECONDS))
    # The client sends 10 MB in a request.
    backlog = [{"step": step, "text": "x" * 4_000_000} for step in range(13)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in backlog))
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowServer) as server:
        server.steps, server.requests = [], 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        env = dict.fromkeys(("WANDB_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy"), url)
        env |= {"WANDB_API_KEY": "0123456789" * 4}
        try:
            toolkit("mirror", run, "--wandb", "online", cwd=tmp_path, env=env)
        finally:
            server.shutdown()
    assert server.steps == list(range(13))
    assert server.requests * SECONDS_FOR_A_REQUEST > PATIENCE_SECONDS
