//! Input that cannot be used.

/// Input that cannot be used, with the cause in words for the person who wrote it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String, pub Option<Field>);

crate::states!(
    /// What an error is about, by the name of the form's field that shows it.
    Field {
    #[default]
    Job = "job",
    Checkpoint = "checkpoint",
    Cluster = "cluster",
    Command = "command",
    Cores = "cores",
    Current = "current",
    EachFile = "inputs",
    Env = "env",
    Files = "files",
    Label = "label",
    Name = "name",
    Nodes = "nodes",
    Outputs = "outputs",
    Password = "password",
    Project = "project",
    Projects = "projects",
    Ranks = "ranks",
    Restarts = "restarts",
    Retries = "retries",
    Role = "role",
    Script = "script",
    Table = "table",
    Time = "time",
    To = "to",
    Weight = "weight",
});

impl Invalid {
    /// Says which key or file the problem is in.
    #[must_use]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self(format!("{place}: {}", self.0), self.1)
    }

    #[must_use]
    pub fn about(self, field: Field) -> Self {
        Self(self.0, Some(field))
    }
}

impl From<Invalid> for std::io::Error {
    fn from(invalid: Invalid) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, invalid)
    }
}

/// Formats an [`Invalid`]. `invalid!(Name: "…")` also says which [`Field`] it is about.
#[macro_export]
macro_rules! invalid {
    ($field:ident: $($format:tt)*) => { $crate::invalid!($($format)*).about($crate::Field::$field) };
    ($($format:tt)*) => { $crate::Invalid(format!($($format)*), None) };
}
