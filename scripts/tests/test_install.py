"""install.sh, with ready binaries and with a tiny project in the place of tokscope's source."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from scripts.common import ROOT, build
from scripts.installing import INSTALLER, Home, write_script

KEPT = "share/tokscope/install.sh"


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "my home")
    home.variables |= {
        "PATH": f"{tmp_path / 'programs'}:{os.environ['PATH']}",
        "CARGO_HOME": os.environ.get("CARGO_HOME", str(Path.home() / ".cargo")),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
    }
    write_script(tmp_path / "programs/systemctl", "exit 1")
    return home


def stand_in(folder, version):
    body = f'[ "$1" != man ] && echo tokscope {version}'
    return write_script(folder / "tokscope", body)


def version(home, prefix=None):
    return home.run((prefix or home.prefix) / "bin/tokscope", "--version").split()[1]


def test_the_real_binary_is_installed_twice_and_removed_without_a_trace(home):
    home.run(INSTALLER, "--binary", build())
    first = home.contents()
    assert ".local/share/man/man1/tokscope-run.1" in first
    assert "quantize" in (home.prefix / "share/bash-completion/completions/tokscope").read_text()
    home.run(INSTALLER, "--binary", build())
    assert home.contents() == first
    home.run(home.prefix / KEPT, "uninstall")
    assert home.contents() == {}
    assert "Nothing is installed" in home.run(INSTALLER, "uninstall")


def test_a_release_folder_installs_the_binary_beside_the_script(home, tmp_path):
    release = stand_in(tmp_path / "release", "1").parent
    for name in ["install.sh", "LICENSE"]:
        shutil.copy(ROOT / name, release)
    prefix = home.path / "it's a $(touch x) [prefix]"
    advice = home.run("sh", release / "install.sh", f"--prefix={prefix.name}/")
    shutil.rmtree(release)
    assert version(home, prefix) == "1" and (prefix / "share/tokscope/LICENSE").exists()
    home.refuses("no repository is known", prefix / KEPT, "update")
    home.run(shlex.split(advice.splitlines()[-1])[-2], "uninstall")
    assert home.contents() == {}


def test_other_files_are_neither_replaced_nor_removed(home, tmp_path):
    binary = stand_in(tmp_path, "1")
    theirs = stand_in(home.prefix / "bin", "1")
    home.refuses("is not a file that this script installed", INSTALLER, "--binary", binary)
    theirs.rename(theirs.with_name("other"))
    theirs.symlink_to("nowhere")
    home.refuses("is not a file that this script installed", INSTALLER, "--binary", binary)
    theirs.unlink()

    write_script(home.prefix / "share/zsh/site-functions/_tokscope", "mine")
    (home.prefix / "share/fish").mkdir()
    before = home.contents()
    home.run(INSTALLER, "--binary", binary)
    added = write_script(home.prefix / "share/tokscope/notes", "mine")
    edited = write_script(home.prefix / "share/bash-completion/completions/tokscope", "mine")
    home.run(INSTALLER, "--binary", stand_in(tmp_path, "2"))
    stand_in(home.prefix / "bin", "from-pip")
    home.run(INSTALLER, "uninstall", "--purge")
    after = home.contents()
    assert before.items() <= after.items() and version(home) == "from-pip"
    files = {home.path / name for name in after.keys() - before.keys() if after[name]}
    assert files == {added, edited, theirs} and "mine" in edited.read_text()


def test_only_a_purge_removes_derived_models_and_never_downloads(home):
    home.run(INSTALLER, "--binary", build())
    home.run(home.prefix / "bin/tokscope", "run", "built-in:Q8_0", "-p", "a", "-n", 1)
    write_script(home.path / ".cache/tokscope/models/mine.gguf", "")
    write_script(home.path / ".cache/huggingface/hub/models--a--b/blobs/c", "")
    assert f"{home.path}/.cache/tokscope" in home.run(INSTALLER, "uninstall")
    assert any(name.endswith("Q8_0.gguf") for name in home.contents())
    home.run(INSTALLER, "--binary", build())
    home.run(INSTALLER, "uninstall", "--purge")
    assert {Path(name).name for name, sum in home.contents().items() if sum} == {"mine.gguf", "c"}


def test_mistakes_change_nothing(home, tmp_path):
    broken = write_script(tmp_path / "broken", "exit 1")
    for reason, *arguments in [
        ("is not a tokscope that runs", "--binary", broken, "--prefix", "new/prefix"),
        ("no such file", "--binary", "missing"),
        ("unknown option", "--purg"),
        ("needs a value", "--prefix"),
        ("needs a value", "--repo", "--upload-pack=x"),
        ("expected install, update or uninstall", "remove"),
        ("goes with uninstall", "--purge"),
        ("expected user, system or none", "--service", "yes"),
        ("cannot read /home/a", "--service", "system", "--prefix", "/home/a"),
        ("systemd cannot run", "--service", "user", "--prefix", "it's"),
        ("are for a build", "--binary", broken, "--ref", "main"),
    ]:
        home.refuses(reason, INSTALLER, *arguments)


def test_a_killed_run_leaves_the_old_version_and_does_not_block_the_next(home, tmp_path):
    home.run(INSTALLER, "--binary", stand_in(tmp_path, "1"))
    os.mkfifo(tmp_path / "started")
    slow = write_script(tmp_path / "slow", f"echo >{tmp_path / 'started'}; sleep 60")
    command = [INSTALLER, "--binary", slow]
    with subprocess.Popen(command, env=home.variables, start_new_session=True) as first:
        (tmp_path / "started").read_text()
        try:
            home.refuses("another install.sh is at work", INSTALLER, "uninstall")
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    assert version(home) == "1"
    home.run(INSTALLER, "--binary", stand_in(tmp_path, "2"))
    assert version(home) == "2"
    home.run(INSTALLER, "uninstall")
    assert home.contents() == {}


def test_what_a_killed_first_install_staged_is_removed(home):
    write_script(home.prefix / ".tokscope-staging/tree/model", "")
    (home.prefix / ".tokscope-staging/pid").write_text(home.run("sh", "-c", "echo $$"))
    home.run(INSTALLER, "uninstall", "--purge")
    assert not any(home.contents().values())


def test_a_full_disk_fails_an_install_cleanly_and_allows_an_uninstall(home, tmp_path):
    home.run(INSTALLER, "--binary", stand_in(tmp_path, "1"))
    half_move = write_script(tmp_path / "programs/mv", 'echo half >"$3"; exit 1')
    home.refuses("free some space", INSTALLER, "--binary", stand_in(tmp_path, "2"))
    half_move.rename(half_move.with_name("mkdir"))
    home.run(INSTALLER, "uninstall", "--purge")
    assert home.contents() == {}


def test_a_damaged_binary_is_named_as_such(home, tmp_path):
    install = [INSTALLER, "--binary", stand_in(tmp_path, "1")]
    home.run(*install)
    (home.prefix / "bin/tokscope").write_text("")
    home.refuses("has changed since it was installed", *install)
    (home.prefix / "bin/tokscope").unlink()
    home.run(*install)
    assert version(home) == "1"


def test_a_service_of_the_other_scope_is_stopped_and_its_paths_have_no_dots(home, tmp_path):
    install = [INSTALLER, "--prefix", "../my home/../p", "--binary", stand_in(tmp_path, "1")]
    home.run(*install, "--service", "user")
    [unit] = tmp_path.glob("p/*/systemd/*/tokscope.service")
    assert f"EnvironmentFile=-{tmp_path}/p/etc/" in unit.read_text()
    log = tmp_path / "log"
    body = f'case $2 in show) echo {unit} ;; *) echo "$@" >>{log} ;; esac'
    write_script(tmp_path / "programs/systemctl", body)
    home.run(tmp_path / "p" / KEPT, "--service", "system")
    assert log.read_text() == "--user disable --now tokscope.service\n" and not unit.exists()
    assert list(tmp_path.glob("p/lib/systemd/system/tokscope.service"))
    home.run(tmp_path / "p" / KEPT, "--service", "none")
    assert not list(tmp_path.glob("p/**/*.service")) and version(home, tmp_path / "p") == "1"


def test_updates_follow_tags_and_branches_and_a_failed_one_changes_nothing(home, tmp_path):
    source = tmp_path / "the source"
    (source / "harness/src").mkdir(parents=True)
    shutil.copy(INSTALLER, source)
    package = 'name = "tokscope"\nversion = "0.1.0"\n'
    (source / "harness/Cargo.toml").write_text(f'[package]\n{package}edition = "2024"\n[workspace]')
    (source / "harness/Cargo.lock").write_text(f"version = 4\n[[package]]\n{package}")

    def git(*arguments):
        home.run("git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@b", *arguments)

    def commit(branch, text):
        git("checkout", "-B", branch)
        (source / "harness/src/main.rs").write_text(f"fn main() {{ println!({text}) }}")
        git("add", "install.sh", "harness/Cargo.*", "harness/src")
        git("commit", "-m", branch)

    git("init")
    commit("main", '"tokscope tagged"')
    git("tag", "v1")
    commit("broken", "not Rust")
    commit("next", '"tokscope next"')
    commit("main", '"tokscope main"')
    installer = home.prefix / KEPT

    home.run(source / "install.sh")
    assert version(home) == "main"
    home.run(installer, "update", "v1")
    assert version(home) == "tagged"
    home.refuses("the build failed", installer, "update", "broken")
    home.refuses("cannot fetch v9", installer, "update", "v9")

    source = source.rename(tmp_path / "moved")
    home.run(installer, "update", "next", "--repo", source.as_uri())
    assert version(home) == "next"
    commit("next", '"tokscope later"')
    git("checkout", "v1")
    home.run(installer, "update")
    assert version(home) == "later"
    home.run(installer, "uninstall")
    assert home.contents() == {}


@pytest.mark.parametrize("scope", ["user", "system"])
def test_the_service_is_valid_keeps_its_settings_and_is_stopped(home, tmp_path, scope):
    prefix = home.path / "100% mine"
    install = [INSTALLER, "--prefix", prefix, "--binary", stand_in(tmp_path, "1")]
    home.run(*install, "--service", scope)
    [unit] = prefix.glob(f"*/systemd/{scope}/tokscope.service")
    settings = prefix / "etc/tokscope/serve.env"
    assert settings.stat().st_mode & 0o077 == 0
    settings.write_text("TOKSCOPE_PORT=9000\n")
    home.run(*install)
    copy = Path(shutil.copy(unit, tmp_path))

    log = tmp_path / "log"
    body = f'case $2 in show) echo {copy} ;; *) echo "$@" >>{log} ;; esac'
    write_script(tmp_path / "programs/systemctl", body)
    home.run(INSTALLER, "--prefix", "other", *install[3:], "--service", scope)
    home.run(INSTALLER, "--prefix", "other", "uninstall")
    assert not log.exists(), "the running service belongs to another prefix"
    assert str(settings) in home.run(prefix / KEPT, "uninstall")
    assert log.read_text() == f"--{scope} disable --now tokscope.service\n"
    assert not unit.exists() and settings.read_text() == "TOKSCOPE_PORT=9000\n"

    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    home.variables["XDG_RUNTIME_DIR"] = str(tmp_path)
    verify = ["systemd-analyze", f"--{scope}", "verify", copy]
    assert "is not executable" in home.attempt(*verify).stderr
    home.run(*install)
    done = home.attempt(*verify)
    assert done.returncode == 0 and "tokscope" not in done.stderr, done.stderr
