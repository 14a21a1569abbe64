import re
import subprocess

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
