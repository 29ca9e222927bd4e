//! What the API says about volunteers.

use gleaner_workunits::{Name, states};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolunteer {
    pub name: Name,
}

/// What is absent stays as it is.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolunteerChange {
    /// `false` also lets a barred volunteer work again.
    pub disabled: Option<bool>,
}

states!(VolunteerState {
    #[default]
    Active = "active",
    /// Their results disagreed too often, so they get no work.
    Barred = "barred",
    /// Their tokens do not work.
    Disabled = "disabled",
});

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VolunteerStatus {
    pub name: Name,
    pub state: VolunteerState,
    /// Of their results that agreed with the accepted one.
    pub credit_core_hours: f64,
    pub agreed: i64,
    pub disagreed: i64,
}
