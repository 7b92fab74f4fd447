//! Conversions between model types and SQL columns.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::event::inbound::Priority;
use crate::model::ids::{
    EventId, OutboxId, ProcessId, PromptId, PublishedEventId, QueueId, RelayOriginId, SequenceNumber,
};
use crate::model::origin::RejectionCode;
use crate::model::process::{Role, RoleReasonCode};
use crate::model::time::Timestamp;
use crate::store::error::SqlResult;

macro_rules! impl_integer_columns {
    ($($name:ident),*) => {$(
        impl ToSql for $name {
            fn to_sql(&self, column: Assign) -> SqlResult<()> {
                self.0.to_sql(column)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                value.as_i64().map(Self)
            }
        }
    )*};
}

impl_integer_columns!(
    Timestamp,
    EventId,
    QueueId,
    ProcessId,
    SequenceNumber,
    PublishedEventId,
    PromptId,
    OutboxId,
    RelayOriginId
);

/// Stores each enum as its discriminant.
macro_rules! impl_discriminant_columns {
    ($($name:ident),*) => {$(
        impl rusqlite::ToSql for $name {
            fn to_sql(&self, column: rusqlite::types::Assign) -> rusqlite::Result<()> {
                rusqlite::ToSql::to_sql(&(*self as i64), column)
            }
        }

        impl rusqlite::types::FromSql for $name {
            fn column_result(value: rusqlite::types::ValueRef<'_>) -> rusqlite::types::FromSqlResult<Self> {
                let discriminant = value.as_i64()?;
                Self::from_repr(discriminant).ok_or(rusqlite::types::FromSqlError::OutOfRange(discriminant))
            }
        }
    )*};
}
pub(super) use impl_discriminant_columns;

impl_discriminant_columns!(Priority);

/// Stores each enum as the name of its variant.
macro_rules! impl_enum_columns {
    ($($name:ident),*) => {$(
        impl rusqlite::ToSql for $name {
            fn to_sql(&self, column: rusqlite::types::Assign) -> rusqlite::Result<()> {
                rusqlite::ToSql::to_sql(<&str>::from(*self), column)
            }
        }

        impl rusqlite::types::FromSql for $name {
            fn column_result(value: rusqlite::types::ValueRef<'_>) -> rusqlite::types::FromSqlResult<Self> {
                value.as_str()?.parse().map_err(rusqlite::types::FromSqlError::other)
            }
        }
    )*};
}
pub(super) use impl_enum_columns;

impl_enum_columns!(Role, RoleReasonCode, RejectionCode);

/// A column that contains JSON.
pub(super) struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> SqlResult<()> {
        serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?
            .into_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}
