//! What the plan knows of the machine under a rank.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::features::images_ahead;
use crate::memory::{self, Room};
use crate::team::{self, Team};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(super) room: Room,
    /// The most that the rank can take.
    pub(crate) limit: usize,
    /// What it has taken so far.
    pub(super) resident: usize,
    pub(super) images_ahead: usize,
}

impl Machine {
    /// As it is now.
    pub(crate) fn here(room: Room, settings: &Settings) -> Self {
        let limit = room.limit(settings.train.memory_limit.as_ref().map(|limit| limit.bytes));
        Self { room, limit, resident: memory::resident(), images_ahead: images_ahead() }
    }

    /// Every rank's. Those on one host have equal shares of its memory.
    pub(crate) fn of_team(team: &Team, room: Room, settings: &Settings) -> Result<Vec<Self>> {
        let hosts = team.gather(team::host())?;
        let sharers = hosts.iter().filter(|&host| *host == hosts[team.rank()]).count();
        team.gather(Self::here(room.shared_by(sharers), settings))
    }
}
