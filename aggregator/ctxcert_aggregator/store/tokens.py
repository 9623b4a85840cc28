"""The `tokens` table. Only the digest of a token's secret is stored."""

import hashlib
from datetime import datetime, timedelta

from ctxcert.messages import label
from ctxcert.text.times import format_moment, stamp
from ctxcert.v1.admin_service_pb2 import Token
from ctxcert.v1.identity_service_pb2 import Role
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Refused, Sql, insert, moment, ms, new_id, query, transaction
from ctxcert_aggregator.store.rows import TokenRow, select, select_one

MOST_AHEAD = timedelta(hours=1)  # replicas' clocks differ, and a token that is dated less far ahead does little harm


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


@transaction
def add(sql: Sql, secret: str, act: Act, *, role: Role.ValueType, name: str, uses: int, expires: datetime) -> Token:
    token = Token(id=new_id(), role=role, uses=uses, expires_at=stamp(expires), name=name, created_by=act.actor)
    insert(
        sql,
        "tokens",
        id=token.id,
        secret_digest=_digest(secret),
        role=role,
        name=name,
        uses_left=uses,
        expires_ms=ms(expires),
        created_ms=ms(act.now),
        created_by=act.actor,
    )
    detail = f"token {token.id}: role {label(Role, role)}, uses {uses}, until {format_moment(expires)}"
    note(sql, act, "token.create", name, detail)
    return token


@query
def usable(sql: Sql, now: datetime) -> list[Token]:
    """Return the tokens that somebody could still join with, oldest first."""
    statement = "SELECT * FROM tokens WHERE uses_left > 0 AND expires_ms > ? ORDER BY created_ms, id"
    return [_described(row) for row in select(sql, TokenRow, statement, ms(now))]


def _described(row: TokenRow) -> Token:
    return Token(
        id=row.id,
        role=row.role,
        uses=row.uses_left,
        expires_at=stamp(moment(row.expires_ms)),
        name=row.name,
        created_by=row.created_by,
    )


@transaction
def revoke(sql: Sql, token_id: str, act: Act) -> Token:
    rows = sql("DELETE FROM tokens WHERE id = ? RETURNING role, name, created_by", token_id)
    if not rows:
        raise Refused(f"there is no token {token_id!r}; `ctxcert token list` shows the ids")
    [row] = rows
    note(sql, act, "token.revoke", row.name, f"token {token_id}")
    return Token(id=token_id, role=row.role, expires_at=stamp(act.now), name=row.name, created_by=row.created_by)


def find(sql: Sql, secret: str) -> TokenRow | None:
    return select_one(sql, TokenRow, "SELECT * FROM tokens WHERE secret_digest = ?", _digest(secret))


@query
def live_id(sql: Sql, secret: str, now: datetime) -> str:
    """Return the id of the token with this secret. Empty if there is none, or it has expired."""
    token = find(sql, secret)
    if token is None or token.expires_ms <= ms(now):
        return ""
    return token.id


def spend(sql: Sql, token_id: str) -> bool:
    """Take one use of a token. Return False if it has none left."""
    return bool(sql("UPDATE tokens SET uses_left = uses_left - 1 WHERE id = ? AND uses_left > 0 RETURNING 1", token_id))


def delete_of_member(sql: Sql, name: str) -> None:
    """Delete the tokens that were made for this name or by it."""
    sql("DELETE FROM tokens WHERE name = ? OR created_by = ?", name, name)


def end_those_made_after(sql: Sql, limit: datetime, act: Act) -> None:
    """Delete the tokens that are dated after a moment. They would last for as much longer as the clock was ahead."""
    for row in sql("DELETE FROM tokens WHERE created_ms > ? RETURNING id, name", ms(limit)):
        note(sql, act, "token.revoke", row.name, f"token {row.id}: it was made while the aggregator's clock was ahead")


def delete_all(sql: Sql) -> None:
    sql("DELETE FROM tokens")
