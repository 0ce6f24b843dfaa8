//! The server's table, and each client's share of it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::io::Errno;

use super::farewells::Farewells;
use super::ports::Ports;
use super::request::{Farewell, Request, Service};
use crate::vfio_user::protocol::Refusal;
use crate::{Subnet, lock};

/// The most ports that a client holds, and the most farewells.
const MAX_FOR_A_CLIENT: usize = 1 << 15;
const DATAGRAM_SIZE: usize = 256;

/// Clones share it.
#[derive(Clone, Default)]
pub(in crate::vfio_user) struct Directory(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    ports: Ports,
    farewells: Farewells,
    tenants: u64,
}

impl Directory {
    pub(in crate::vfio_user) fn admit(&self) -> Tenant {
        let mut table = lock(&self.0);
        table.tenants += 1;
        Tenant {
            directory: self.clone(),
            number: table.tenants,
            ports: BTreeMap::new(),
            farewells: BTreeMap::new(),
        }
    }

    /// Sends the farewells that are due, and says whether it should be called again soon.
    pub(in crate::vfio_user) fn send_farewells(&self, subnet: &Subnet) -> bool {
        lock(&self.0).farewells.send(subnet)
    }

    /// Sends the farewells for other machines, before the server stops.
    pub(in crate::vfio_user) fn finish(&self, subnet: &Subnet, clock: impl Fn() -> Duration) {
        let farewells = std::mem::take(&mut lock(&self.0).farewells);
        farewells.finish(subnet, clock);
    }
}

/// One client. Dropping it frees its ports, and has its farewells sent.
pub(in crate::vfio_user) struct Tenant {
    directory: Directory,
    number: u64,
    ports: BTreeMap<u32, Service>,
    farewells: BTreeMap<u32, Farewell>,
}

impl Tenant {
    /// Appends the answer to `out`.
    pub(in crate::vfio_user) fn answer(
        &mut self,
        body: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let ports = &mut lock(&self.directory.0).ports;
        let answer = match serde_json::from_slice(body).map_err(Refusal::invalid)? {
            Request::Bind { id, binding } => {
                require_room(&self.ports, id, "ports")?;
                if self
                    .ports
                    .get(&id)
                    .is_some_and(|&held| held != binding.service)
                {
                    return Err(Refusal::invalid("it is bound to another port"));
                }
                let taken = ports.bind((self.number, id), binding);
                self.ports.extend(taken.map(|service| (id, service)));
                serde_json::to_writer(out, &taken.map(|service| service.port))
            }
            Request::Release { id } => {
                if let Some(service) = self.ports.remove(&id) {
                    ports.release((self.number, id), service);
                }
                serde_json::to_writer(out, &())
            }
            Request::Find(service) => serde_json::to_writer(out, &ports.find(&service)),
            Request::Bequeath { id, farewell: None } => {
                self.farewells.remove(&id);
                serde_json::to_writer(out, &())
            }
            Request::Bequeath {
                id,
                farewell: Some(farewell),
            } => {
                require_room(&self.farewells, id, "connections")?;
                if farewell.datagram.len() != DATAGRAM_SIZE {
                    return Err(Refusal::invalid("a management datagram has 256 bytes"));
                }
                self.farewells.insert(id, farewell);
                serde_json::to_writer(out, &())
            }
        };
        answer.map_err(Refusal::invalid)
    }
}

fn require_room<T>(held: &BTreeMap<u32, T>, id: u32, what: &str) -> Result<(), Refusal> {
    match held.len() < MAX_FOR_A_CLIENT || held.contains_key(&id) {
        true => Ok(()),
        false => Err(Refusal::new(
            Errno::NOMEM,
            format!("a client may have {MAX_FOR_A_CLIENT} {what}"),
        )),
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        let mut table = lock(&self.directory.0);
        for (&id, &service) in &self.ports {
            table.ports.release((self.number, id), service);
        }
        table
            .farewells
            .add(std::mem::take(&mut self.farewells).into_values());
    }
}
