"""Checks Debian's MariaDB with the library preloaded. `run` builds it, and calls this."""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from databases import CONNECTIONS, load, start, sysbench
from servers import Server, passed, wait_until
from sweeps import HAS_KEYS, Sweeper


def begin(built: Path, server: Server, statements: str) -> "subprocess.Popen[str]":
    command = [built / "usr/bin/mariadb", "--no-defaults", "-uroot", "-NS", server.port, "sbtest"]
    with server.log.open("a") as log:
        return subprocess.Popen(
            [*command, "-e", statements], stdout=subprocess.PIPE, stderr=log, text=True
        )


def finish(server: Server, client: "subprocess.Popen[str]") -> str:
    output = client.communicate(timeout=120)[0]
    assert client.returncode == 0, server.log.read_text()
    return output


def sql(built: Path, server: Server, statements: str) -> str:
    return finish(server, begin(built, server, statements))


def secrets_found(built: Path, folder: Path, side: str) -> int:
    """How many of the other connections' secrets one connection can read, during and after them."""
    sweeper, done = Sweeper(built, folder), folder / "done"
    mark = os.urandom(16)
    secrets = [mark + os.urandom(16) for _ in range(CONNECTIONS)]
    (folder / "secret-own").write_bytes(own := os.urandom(32))
    done.unlink(missing_ok=True)
    with start(built, folder, side, env={"OVER_READ": str(sweeper.dump)}) as server:
        for name in "hold", "over_read", "peek":
            sql(built, server, f"CREATE OR REPLACE FUNCTION {name} RETURNS INT SONAME 'planted.so'")
        holders = []
        for number, secret in enumerate(secrets):
            (folder / f"secret-{number}").write_bytes(secret)
            holders.append(begin(built, server, f"SELECT hold({number}, {int(number < 8)})"))
        wait_until(lambda: not any(folder.glob("secret-[0-9]*")), "the secrets to be read")
        during = sweeper.after(lambda: sql(built, server, "SELECT over_read()"))
        done.touch()
        assert all(finish(server, holder) == "1\n" for holder in holders)
        after = sweeper.after(lambda: sql(built, server, "SELECT over_read()"))
    assert own in during and own in after
    marked = re.compile(b"(?s)" + re.escape(mark) + b".{16}")
    return len(set(secrets) & {*marked.findall(during.bytes), *marked.findall(after.bytes)})


def check_stray_read(built: Path, folder: Path) -> None:
    """It stops the server, unless the operator has named the function."""
    for env in {}, {"COFFERDAM_MARIADB_SHARING": "_ZN17Item_func_udf_int7val_intEv"}:
        (folder / "done").unlink(missing_ok=True)
        (folder / "secret-0").write_bytes(b"A" * 32)
        with start(built, folder, "protected", env=env) as server:
            holder = begin(built, server, "SELECT hold(0, 0)")
            wait_until(lambda: not (folder / "secret-0").exists(), "the secret to be read")
            answer = begin(built, server, "SELECT peek()").communicate(timeout=120)[0]
            assert answer == ("65\n" if env else ""), answer
            assert env or server.process.wait(120)
            assert (
                "add one of its\nfunctions to COFFERDAM_MARIADB_SHARING" in server.log.read_text()
            )
        holder.communicate(timeout=120)
    passed("a read of another stack stops the server, with a message that names the fix")


def ids_where(built: Path, server: Server, condition: str, count: int) -> list[str]:
    """Waits until there are so many such connections."""
    query = f"SELECT id FROM information_schema.processlist WHERE {condition}"
    wait_until(lambda: len(sql(built, server, query).split()) == count, condition)
    return sql(built, server, query).split()


def kill(built: Path, server: Server, ids: list[str]) -> None:
    sql(built, server, "".join(f"KILL QUERY {number};" for number in ids))


def check_waiting(built: Path, server: Server) -> None:
    """More connections than there are keys wait for one, which then needs a key itself."""
    sql(built, server, "CREATE TABLE locked (n INT) ENGINE = MEMORY")
    holder = begin(built, server, "LOCK TABLES locked WRITE; DO SLEEP(600)")
    sleeper = ids_where(built, server, "state = 'User sleep'", 1)
    waiters = [begin(built, server, "INSERT INTO locked VALUES (1)") for _ in range(CONNECTIONS)]
    ids_where(built, server, "state LIKE 'Waiting for table%'", CONNECTIONS)
    kill(built, server, sleeper)
    holder.communicate(timeout=120)
    for waiter in waiters:
        finish(server, waiter)
    assert sql(built, server, "SELECT SUM(n) FROM locked; DROP TABLE locked") == f"{CONNECTIONS}\n"
    passed(f"{CONNECTIONS} connections wait for a lock, and get it after a KILL")


def check_long_statements(built: Path, server: Server) -> None:
    """They do not keep every key from the administrator."""
    for query in "SELECT SLEEP(600)", "SELECT SUM(seq DIV 3) FROM seq_1_to_1000000000000":
        clients = [begin(built, server, query) for _ in range(CONNECTIONS)]
        ids = ids_where(built, server, f"info = '{query}'", CONNECTIONS)
        assert "SLEEP" in query or "seq_1" in sql(built, server, f"SHOW EXPLAIN FOR {ids[0]}")
        kill(built, server, ids)
        for client in clients:
            client.communicate(timeout=120)
    passed(f"{CONNECTIONS} connections sleep or compute, and another can examine and kill them")


def check_parallel_repair(built: Path, server: Server) -> None:
    for engine in "myisam", "aria":
        statements = f"""
            CREATE OR REPLACE TABLE broken (a INT, b INT, KEY (a), KEY (b)) ENGINE = {engine}
                SELECT seq AS a, -seq AS b FROM seq_1_to_20000;
            SET {engine}_repair_threads = 2; REPAIR TABLE broken; CHECK TABLE broken
        """
        assert sql(built, server, statements).count("status\tOK") == 2
    passed("the threads of a parallel repair use their connection's stack")


def check_flushes(built: Path, server: Server) -> None:
    """Aria's flushes find each other on their stacks, and so do those who wait for a table's."""
    work = [
        f"CREATE OR REPLACE TABLE flushed_{number} (n INT) ENGINE = Aria TRANSACTIONAL = 0;"
        + f"INSERT INTO flushed_{number} SELECT seq FROM seq_1_to_5000;" * 100
        for number in range(4)
    ]
    sql(built, server, "CREATE OR REPLACE TABLE busy ENGINE = InnoDB SELECT 1 AS n")
    work += ["SELECT SLEEP(0.01) FROM busy;" * 100] * 4
    work += ["OPTIMIZE TABLE busy; FLUSH TABLES;" * 20]
    for client in [begin(built, server, statements) for statements in work]:
        finish(server, client)
    passed("connections flush tables at once, and wait for each other's flushes")


def check_work(built: Path, folder: Path, *options: str) -> None:
    with start(built, folder, "protected", *options) as server:
        for engine in "memory", "innodb":
            sysbench(server, engine, "prepare")
            assert load(server, engine, CONNECTIONS, 2)[1] > 0
            assert sql(built, server, "SELECT COUNT(*) FROM sbtest1") == "1000\n"
            sysbench(server, engine, "cleanup")
        passed(
            f"sysbench runs on {CONNECTIONS} connections, in memory and in InnoDB {options or ''}"
        )
        check_waiting(built, server)
        check_long_statements(built, server)
        check_parallel_repair(built, server)
        check_flushes(built, server)
        sql(built, server, "SHUTDOWN")
        assert server.process.wait(120) == 0, server.log.read_text()


def check_refusal(built: Path, folder: Path, says: str, *options: str) -> None:
    try:
        with start(built, folder, "protected", *options):
            raise AssertionError(f"it has started with {options}")
    except RuntimeError as error:
        assert says in str(error), error
    passed(f"the server is refused, and told: {says}")


def main(built: Path, folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not HAS_KEYS:
        check_refusal(built, folder, "use a CPU that has them")
        print("test mariadb ... ignored, needs protection keys")
        return
    assert secrets_found(built, folder, "unprotected") == CONNECTIONS
    assert secrets_found(built, folder, "protected") == 0
    passed(f"an over-read finds all {CONNECTIONS} other stacks, and with protection none")
    check_stray_read(built, folder)
    check_work(built, folder)
    check_work(built, folder, "--log-bin=binary", "--performance-schema")
    check_refusal(built, folder, "set thread_handling", "--thread-handling=pool-of-threads")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
