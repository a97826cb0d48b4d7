"""No error, warning or repr shows a password."""

import traceback
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from table_support import ALL, ARRAY, DIM, free_port

import jaxshard
from jaxshard import ShardingError, Table

MARKS = [*"/?#@:[]%&=\\ '\"\n\t\0,;é℀\ud800", "://", "#@", "@/", "?a=", "&a=", "%2", "/#?@"]
PASSWORDS = [password for mark in MARKS for password in (f"Xy7{mark}Zq9", f"{mark}Xy7", f"Zq9{mark}")]


def assert_hidden(text):
    assert "xy7" not in text.lower() and "zq9" not in text.lower()


def assert_refused_quietly(use, *args):
    with pytest.raises(ShardingError) as caught:
        use(*args)
    errors = [caught.value]
    for error in errors:
        errors += filter(None, {error.__cause__, error.__context__})
        assert_hidden("".join(traceback.format_exception(error)) + repr(error))


@pytest.mark.parametrize(
    "form",
    [
        "valkey://:{}@{}#items",
        "redis://user:{}@{}/0",
        "valkey://{1}?password={0}",
        "valkey://{1}/0?db=0&password={0}#items",
        "other://user:{}@{}",
        "user:{}@{}",
    ],
)
def test_a_url_that_fails(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in (form.format(password, f"127.0.0.1:{free_port()}") for password in PASSWORDS):
        for given in (url, [url, url], Path(url)):
            assert_refused_quietly(Table, DIM, None, 8, given)
            assert_refused_quietly(jaxshard.save, given, 1)
            assert_refused_quietly(jaxshard.restore, given, 1)
        assert_refused_quietly(Table.from_array, ARRAY, url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["https://user:Xy7@host/plan.json", "gs://Xy7/plan.json", "me:Xy7@host:21"])
def test_a_url_is_not_a_plans_file(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(url).parent.mkdir(parents=True, exist_ok=True)
    plan = jaxshard.parallelize(lambda x: x + 1).plan(ARRAY)
    for use in (plan.save, plan.save_html, jaxshard.Plan.load, lambda at: jaxshard.parallelize(plan=at)):
        for given in (url, Path(url), url.encode(), [url]):
            assert_refused_quietly(use, given)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("form", ["valkey://:{}@{}#a%40b", "valkey://{1}?password={0}#a%40b"])
def test_an_encoded_password_works_and_stays_hidden(form, start_server):
    server, password = start_server(), "Xy7/#?@: é&Zq9"
    server.client.config_set("requirepass", password)
    url_with = lambda password: form.format(quote(password, safe=""), f"127.0.0.1:{server.port}")
    assert_refused_quietly(Table, DIM, None, 8, url_with("Xy7"))
    table = Table.from_array(ARRAY, 24, url_with(password))
    np.testing.assert_array_equal(table.read(ALL), ARRAY)
    assert server.client.exists("jaxshard:a@b:0:rows")
    assert_hidden(repr(table))
    assert_refused_quietly(Table, DIM + 1, None, 8, url_with(password))
    table._handle.backing.mark_dirty()
    table.close(discard=True)
    with pytest.warns(UserWarning, match="left dirty") as warned:
        Table(DIM, len(ARRAY), 24, url_with(password))
    assert_hidden(str(warned[0].message))


def test_a_server_that_repeats_the_password(start_server):
    server = start_server("--rename-command", "AUTH", "")
    assert_refused_quietly(Table, DIM, None, 8, server.url.replace("//", "//:Xy7@"))
