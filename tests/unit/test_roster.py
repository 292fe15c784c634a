import textwrap

import pytest

from phalanx.daemon import site
from phalanx.errors import PhalanxError
from phalanx.transport import identity


def write(folder, certificate):
    (path := folder / "run.toml").write_text(f'[[peers]]\nname = "a"\ncertificate = {certificate}\n')
    return path


@pytest.mark.parametrize(
    "typed", [str, lambda pem: textwrap.indent(pem, "    "), lambda pem: pem.replace("\n", "\r\n")]
)
def test_a_run_file_can_hold_its_certificates_and_the_key_is_found_beside_it(tmp_path, typed):
    key, certificate = identity.generate("a", tmp_path / "keys")
    pem = certificate.read_text()
    certificate.unlink()
    here = site.load(write(tmp_path, f'"""\n{typed(pem)}"""'), "a")
    assert (here.identity.key, here.identity.certificates) == (key.read_bytes(), {"a": pem.encode()})
    assert here.run.model_dump(mode="json", warnings="error")["peers"][0]["certificate"].count("-----") == 4


def test_a_key_is_found_beside_its_certificate_or_in_keys(tmp_path):
    key, _ = identity.generate("a", tmp_path / "elsewhere")
    path, pem = write(tmp_path, '"elsewhere/a.crt"'), key.read_bytes()
    assert site.load(path, "a").identity.key == pem
    assert site.load(path, "a").run.model_dump_json(warnings="error")
    (tmp_path / "keys").mkdir()
    key.rename(tmp_path / "keys/a.key")
    assert site.load(path, "a").identity.key == pem


def test_a_key_pasted_for_a_certificate_is_refused_and_not_shown(tmp_path):
    key, _ = identity.generate("a", tmp_path / "keys")
    with pytest.raises(PhalanxError, match=r"^a's certificate in the run file is not a PEM certificate$"):
        site.load(write(tmp_path, f'"""{key.read_text()}"""'), "a")


@pytest.mark.parametrize(
    ("advertised", "listen"),
    [
        ("alice.example.org:7000", "[::]:7000"),
        ("192.0.2.1:7000", "[::]:7000"),  # A router's.
        ("127.0.0.1:7000", "127.0.0.1:7000"),
        ("localhost:7000", "localhost:7000"),
    ],
)
def test_a_site_listens_everywhere_unless_its_address_is_its_own(tmp_path, advertised, listen):
    identity.generate("a", tmp_path)
    assert site.load(write(tmp_path, f'"a.crt"\naddress = "{advertised}"'), "a").listen == listen
