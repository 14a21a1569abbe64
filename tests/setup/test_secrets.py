import re
import subprocess
import types

import pytest

import samerun
from samerun.setup import secrets


@pytest.mark.parametrize(
    "text",
    [
        "--hub_token SECRET",
        "run --api-key=SECRET --lr 1",
        "https://user:SECRET@example.com/repo.git",
        "https://SECRET@example.com/repo.git",
        "https://example.com/file?sig=SECRET&x=1",
        "+API_KEY = 'SECRET'",
        '+    "password": "SECRET",',
        '+os.environ["HF_TOKEN"] = "SECRET"',
        '+login(token="SECRET")',
        "+export WANDB_API_KEY=SECRET",
        "+  clientSecret: SECRET",
        '+add_argument("--hub_token", default="SECRET")',
        '+add_argument("--hub_token", type=str, default="SECRET")',
        '+def load(api_key: str | None = "SECRET"):',
        '+API_KEY: Final[str] = "SECRET"',
        '+API_KEY = (\n+    "SECRET"\n+)',
        '+token = """SECRET"""',
        '+setdefault(\n+            "WANDB_API_KEY",\n+            "SECRET",',
        """+config = '{"api_key": "SECRET"}'""",
        r'+    "login(token=\"SECRET\")\n",',
        '+wandb.login(key="SECRETSECRETSECRETSECRET")',
        '+curl -H "X-API-Key: SECRET"',
        "+PGPASSWORD=SECRET",
        "------BEGIN PRIVATE KEY-----\n-SECRET\n-SECRET\n------END PRIVATE KEY-----",
        "Authorization: Bearer SECRETSECRET",
        "+db_pass = 'SECRET'",
        "+ENV HF_TOKEN SECRET",
        "s3://user:a/SECRET@host/b",
        "hf_SECRETSECRETSECRETSECRET",
        "-----BEGIN PRIVATE KEY-----\n+SECRET\n+-----END PRIVATE KEY-----",
    ],
)
def test_secrets_are_masked(text):
    assert "SECRET" not in secrets.mask_diff(text)


@pytest.mark.parametrize(
    "text",
    [
        "use_cls_token=True",
        "--max_tokens 5",
        "pad_token='<pad>'",
        "key='label'",
        "--tokenizer gpt2",
        "a@b.c",
        "TOKEN = '<pad>'",
        "http://host:80/a@b",
        'class Secret:\n    """A docstring."""',
    ],
)
def test_other_text_is_not(text):
    assert secrets.mask_diff(text) == text


def test_nothing_stored_holds_a_secret(script, cli, tmp_path):
    source = """
        import samerun
        @samerun.traceable
        class Client:
            def __init__(self, api_key, max_tokens=5, **more): pass
        Client("SECRET1", url="s3://a:SECRET2@host/b", headers={"Authorization": "SECRET3"},
               call=lambda: dict(password="SECRET4"), command=["--token", "SECRET5"])
        samerun.log("config", {"hub_token": "SECRET6"})
    """
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    path = script(source)
    script("", "settings.yaml")
    for words in (
        "init",
        "remote add origin https://u:SECRET7@example.com/r",
        "add .",
        "commit -m x",
    ):
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    script("rate: 2\napi_key: SECRET8\n", "settings.yaml")

    cli("record", "-o", "run", path, "--hub_token", "SECRET9", env={"HF_TOKEN": "SECRET0"})

    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*.json"))
    assert b"SECRET" not in stored
    shown = cli("show", "run").stdout
    for words in (
        "max_tokens = 5",
        "+rate: 2",
        "https://***@example.com/r",
        "HF_TOKEN: ***",
        "--hub_token, ***",
    ):
        assert words in shown


def test_masked_values_that_differ_still_differ(logged):
    assert (
        samerun.compare(logged({"token": "cat"}), logged({"token": "dog"})).verdict == "different"
    )


def test_argv():
    argv = "--api_keys A B --lr 1 --opts API_KEY C RATE 2 --token D data"

    assert " ".join(secrets.mask_argv(argv.split())) == re.sub(r"\b[A-D]\b", "***", argv)


@pytest.mark.parametrize(
    "code",
    [
        'session.get(url, auth=("me", "SECRET"))',
        'session.auth = HTTPBasicAuth(\n    "me",\n    "SECRET",\n)',
        'wandb.login(anonymous="never", key="SECRET")',
        'login("SECRET")',
        'config = {"wandb": {"project": "x", "key": "SECRET"}}',
        'config["credentials"]["value"] = "SECRET"',
        'token = os.environ.get("HF_TOKEN") or "SECRET"',
        'found = os.getenv("DB_PASSWORD", "SECRET")',
        'API_KEYS = [\n    "SECRET1",\n    "SECRET2",\n]',
        'Client(key="0SECRET1b2c3d4e5f6a7b8c9d0")',
        'keyring.set_password("service", "me", "SECRET")',
        'run("wandb login --relogin SECRET")',
        'run("export HFTOKEN=SECRET && train")',
        'run("docker login -u me -p SECRET host")',
        'run("curl -u me:SECRET https://host")',
        'run("aws configure set aws_secret_access_key SECRET")',
        'run(["wandb", "login", "SECRET"])',
        'connect("Uid=me;Pwd=SECRET;")',
        'load("rate: 2\\nwandb_api_key: SECRET\\n")',
        'load("""\nwandb:\n  key: SECRET\n""")',
        'use("SG.SECRETSECRETSECRET1234.' + "x" * 43 + '")',
        'use("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.SECRET")',
        'use("gsk_SECRETSECRETSECRETSECRET")',
    ],
)
def test_source_is_masked_by_what_leads_to_a_literal(code):
    diff = "+" + code.replace("\n", "\n+")

    assert "SECRET" not in secrets.mask_code(code) + secrets.mask_diff(diff)


@pytest.mark.parametrize(
    "text",
    [
        "+credentials:\n+  user: me\n+  value: SECRET\n",
        "+password: |\r\n+  SECRET\r\n",
        ' [wandb]\n+key = "SECRET"',
        "+api_keys:\n+  - SECRET",
        "machine api.wandb.ai\n  login user\n  password SECRET",
        "extra=api_key=SECRET",
    ],
)
def test_settings_are_masked_by_the_keys_above_them(text):
    assert "SECRET" not in secrets.mask_text(text)


@pytest.mark.parametrize(
    "code",
    [
        'x = einsum("bqd,bkd->bqk", query, key)',
        'rows.sort(key=itemgetter("length"))',
        'token = batch["input_ids"][0]',
        'token = os.environ["HF_TOKEN"]',
        'self.token = nn.Embedding(9, 4, device="cuda")',
        'login(token=os.getenv("HF_TOKEN"))\nname = "resnet"',
        'key = "model.layers.0.self_attn.q_proj.weight"',
        'PWD = "/home/me"',
        "wrapped = DistributedDataParallel(model)",
    ],
)
def test_ordinary_source_stays_readable(code):
    assert secrets.mask_code(code) == code


def test_values_are_masked_by_every_name_that_leads_to_them(logged):
    @samerun.traceable
    class Job:
        def __init__(self, **settings):
            pass

        def auth(self):
            return "readable"

    job = Job(
        wandb={"key": "SECRET1", "project": "readable"},
        credentials=types.SimpleNamespace(inner={"value": ["SECRET2"]}),
        headers=[("X-Api-Key", "SECRET3")],
    )
    run = samerun.load(logged({"credentials": {"a": ["SECRET4"]}, "token": {"text": "readable"}}))

    stored = samerun.describe(job).to_json() + repr(run.entries)

    assert "SECRET" not in stored and stored.count("readable") == 3


def test_argv_pairs_run_together_flags_and_variables(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "DDDDDDDD")
    argv = "--set wandb.api_key A --hftoken B wandb login C --id DDDDDDDD secrets.yaml data"

    assert " ".join(secrets.mask_argv(argv.split())) == re.sub(r"\b[A-D]+\b", "***", argv)


def test_a_string_that_an_earlier_release_left_unmasked_is_the_same(logged, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(secrets, "is_secret", lambda *_: False)
        old = logged({"credentials": {"value": "cat"}})

    verdicts = [
        samerun.compare(old, logged({"credentials": {"value": value}})).verdict
        for value in ("cat", "dog")
    ]

    assert verdicts == ["identical", "different"]
