//! What each command does.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::time::Duration;

use ehca_driver::Transport;
use zerocopy::{Immutable, IntoBytes};

use super::abi::{self, command, read};
use super::channels::Opened;
use super::replies::{addresses, paths, qp_attributes};
use super::service::Service;
use crate::abi::*;
use crate::cm::{Address, Host, IbAddress, Refusal, Setting};
use crate::error::{Error, Result, require};

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Done,
    /// The command is to be run again once the channel is readable.
    NoEventYet,
}

impl From<Refusal> for Error {
    fn from(Refusal(errno, reason): Refusal) -> Self {
        Self::new(errno, reason)
    }
}

/// Reads and writes the program's memory at the addresses in a command. Making one is the unsafe step.
pub(super) struct ProgramMemory {
    /// The most bytes that the reply may take.
    room: usize,
}

impl ProgramMemory {
    /// # Safety
    /// The command's `response` must have this much room, and an option's value must be readable.
    pub(super) unsafe fn new(room: u16) -> Self {
        Self { room: room.into() }
    }

    /// Replies have grown at their ends, and an older librdmacm has room for less.
    fn write(&self, address: u64, reply: &(impl IntoBytes + Immutable)) -> Result<()> {
        if address == 0 {
            return Err(Error::new(
                libc::EFAULT,
                "there is nowhere to put the reply",
            ));
        }
        let reply = reply.as_bytes();
        // SAFETY: see `new`.
        unsafe {
            with_exposed_provenance_mut::<u8>(address as usize)
                .copy_from(reply.as_ptr(), self.room.min(reply.len()))
        };
        Ok(())
    }

    fn value_of(&self, option: &abi::SetOption) -> Result<&[u8]> {
        // SAFETY: see `new`.
        unsafe {
            array(
                with_exposed_provenance(option.value as usize),
                option.length,
            )
        }
    }
}

impl Service {
    pub(super) fn run(
        &mut self,
        channel: Opened<'_>,
        command: u32,
        body: &[u8],
        response: &ProgramMemory,
    ) -> Result<Outcome> {
        if matches!(
            command,
            command::BIND | command::RESOLVE_ADDR | command::LISTEN
        ) {
            // A channel that was closed a moment ago may hold the port.
            self.close_channels();
        }
        match command {
            command::GET_EVENT => return self.get_event(channel, read(body)?, response),
            command::CREATE_ID => self.create_id(channel, &read(body)?, response),
            command::DESTROY_ID => self.destroy_id(channel, &read(body)?, response),
            command::MIGRATE_ID => self.migrate_id(channel, &read(body)?, response),
            command::BIND => self.bind(channel, &read(body)?),
            command::RESOLVE_ADDR => self.resolve_address(channel, &read(body)?),
            command::RESOLVE_ROUTE | command::LISTEN | command::NOTIFY => {
                self.run_with_value(channel, command, read(body)?)
            }
            command::QUERY => self.query(channel, &read(body)?, response),
            command::INIT_QP_ATTR => self.init_qp_attr(channel, &read(body)?, response),
            command::SET_OPTION => self.set_option(channel, &read(body)?, response),
            command::CONNECT => self.connect(channel, &read(body)?),
            command::ACCEPT => self.accept(channel, &read(body)?),
            command::REJECT => self.reject(channel, &read(body)?),
            command::DISCONNECT => self.disconnect(channel, read(body)?),
            command::JOIN_MCAST => self.join(channel, &read(body)?, response),
            command::LEAVE_MCAST => self.leave(channel, &read(body)?, response),
            command::WRITE_CM_EVENT => self.write_event(channel, &read(body)?),
            _ => Err(Error::new(
                libc::ENOSYS,
                format!("command {command} is not supported"),
            )),
        }?;
        Ok(Outcome::Done)
    }

    fn get_event(
        &mut self,
        channel: Opened<'_>,
        address: u64,
        response: &ProgramMemory,
    ) -> Result<Outcome> {
        let Some(event) = self.channels.take(channel) else {
            return Ok(Outcome::NoEventYet);
        };
        if event.child.is_some() {
            self.manager.request_taken(event.id);
        }
        response.write(address, &event.reply)?;
        Ok(Outcome::Done)
    }

    fn write_event(&mut self, channel: Opened<'_>, event: &abi::WriteEvent) -> Result<()> {
        const USER_AND_INTERNAL: [u32; 2] = [18, 19];
        require(
            USER_AND_INTERNAL.contains(&event.kind),
            "a program can write only its own kind of event",
        )?;
        let id = self.channels.id(channel, event.id)?;
        self.channels.echo(
            id,
            abi::EventReply::new(event.kind, event.status, &event.argument),
        );
        Ok(())
    }

    fn create_id(
        &mut self,
        channel: Opened<'_>,
        create: &abi::CreateId,
        response: &ProgramMemory,
    ) -> Result<()> {
        let transport = match create.qp_type.into() {
            IBV_QPT_RC => Some(Transport::Rc),
            IBV_QPT_UC => Some(Transport::Uc),
            IBV_QPT_UD => Some(Transport::Ud),
            _ => None,
        };
        let id = self.manager.create(create.space, transport)?;
        self.channels.add_id(channel, id, create.uid);
        response.write(create.response, &id)
    }

    fn destroy_id(
        &mut self,
        channel: Opened<'_>,
        destroy: &abi::IdAndValueWithReply,
        response: &ProgramMemory,
    ) -> Result<()> {
        let id = self.channels.id(channel, destroy.id)?;
        let (reported, unseen_children) = self.channels.remove_id(channel, id);
        for id in unseen_children.into_iter().chain([id]) {
            self.manager.destroy(&mut self.link, id);
        }
        response.write(destroy.response, &reported)
    }

    fn migrate_id(
        &mut self,
        channel: Opened<'_>,
        migrate: &abi::IdAndValueWithReply,
        response: &ProgramMemory,
    ) -> Result<()> {
        let from = Opened::find(migrate.value.cast_signed())?;
        let id = self.channels.id(from, migrate.id)?;
        response.write(migrate.response, &self.channels.migrate(id, from, channel))
    }

    fn bind(&mut self, channel: Opened<'_>, bind: &abi::Bind) -> Result<()> {
        let id = self.channels.id(channel, bind.id)?;
        Ok(self
            .manager
            .bind(&mut self.link, id, bind.address.address(bind.size)?)?)
    }

    fn resolve_address(
        &mut self,
        channel: Opened<'_>,
        resolve: &abi::ResolveAddress,
    ) -> Result<()> {
        let id = self.channels.id(channel, resolve.id)?;
        let source =
            (resolve.source_size != 0).then(|| resolve.source.address(resolve.source_size));
        let addresses = (
            source.transpose()?,
            resolve.destination.address(resolve.destination_size)?,
        );
        let timeout = Duration::from_millis(resolve.timeout_ms.into());
        Ok(self
            .manager
            .resolve_address(&mut self.link, id, addresses, timeout)?)
    }

    fn run_with_value(
        &mut self,
        channel: Opened<'_>,
        command: u32,
        abi::IdAndValue { id, value }: abi::IdAndValue,
    ) -> Result<()> {
        let (id, link) = (self.channels.id(channel, id)?, &mut self.link);
        Ok(match (command, value) {
            (command::LISTEN, backlog) => self.manager.listen(link, id, backlog),
            (command::RESOLVE_ROUTE, wait) => {
                self.manager
                    .resolve_route(link, id, Duration::from_millis(wait.into()))
            }
            (_, IBV_EVENT_COMM_EST) => self.manager.notify_established(link, id),
            _ => Err(Refusal(
                libc::EINVAL,
                "only IBV_EVENT_COMM_EST can be notified",
            )),
        }?)
    }

    fn query(
        &mut self,
        channel: Opened<'_>,
        query: &abi::IdAndValueWithReply,
        response: &ProgramMemory,
    ) -> Result<()> {
        const ADDRESSES: u32 = 0;
        const PATH: u32 = 1;
        const GIDS: u32 = 2;
        let id = self
            .manager
            .describe(self.channels.id(channel, query.id)?)?;
        let gid = |gid, service_id| {
            Some(Address::Ib(IbAddress {
                gid,
                pkey: id.pkey,
                service_id,
                service_mask: u64::MAX,
            }))
        };
        let pair = match query.value {
            ADDRESSES => [id.source, id.destination],
            GIDS => [
                gid(
                    id.port.map(|port| port.gid).unwrap_or_default(),
                    id.source_service_id(),
                ),
                gid(id.destination_gid, id.destination_service_id()),
            ],
            PATH => return response.write(query.response, &paths(id)),
            _ => return Err(Error::new(libc::ENOSYS, "that query is not supported")),
        };
        response.write(query.response, &addresses(id, pair, self.link.guid()))
    }

    fn init_qp_attr(
        &mut self,
        channel: Opened<'_>,
        ask: &abi::IdAndValueWithReply,
        response: &ProgramMemory,
    ) -> Result<()> {
        let known = self
            .manager
            .qp_attributes(self.channels.id(channel, ask.id)?)?;
        response.write(ask.response, &qp_attributes(&known, ask.value)?)
    }

    fn set_option(
        &mut self,
        channel: Opened<'_>,
        option: &abi::SetOption,
        response: &ProgramMemory,
    ) -> Result<()> {
        const ID: u32 = 0;
        const IB: u32 = 1;
        let (id, value) = (
            self.channels.id(channel, option.id)?,
            response.value_of(option)?,
        );
        let setting = match (option.level, option.name, value) {
            (ID, 0, &[class]) => Setting::TypeOfService(class),
            (ID, 1, [_, _, _, _]) => Setting::ReuseAddress(value != [0; 4]),
            (ID, 2, [_, _, _, _]) => Setting::FamilyOnly(value != [0; 4]),
            (ID, 3, &[exponent]) => Setting::AckTimeout(exponent),
            (ID, 0..=3, _) => return Err(Error::invalid("the option's value has the wrong size")),
            (IB, 1, _) => {
                let mut given = value
                    .chunks(size_of::<abi::PathData>())
                    .flat_map(read::<abi::PathData>);
                let primary = given.find(|it| it.flags == abi::BIDIRECTIONAL_PRIMARY);
                let primary =
                    primary.ok_or(Error::invalid("no path is primary and bidirectional"))?;
                return Ok(self.manager.set_path(id, primary.path)?);
            }
            _ => return Err(Error::new(libc::ENOSYS, "there is no such option")),
        };
        Ok(self.manager.set(id, setting)?)
    }

    fn connect(&mut self, channel: Opened<'_>, connect: &abi::Connect) -> Result<()> {
        let id = self.channels.id(channel, connect.id)?;
        let own = connect
            .parameters
            .given()
            .ok_or(Error::invalid("the parameters are missing"))?;
        Ok(self.manager.connect(&mut self.link, id, own)?)
    }

    fn accept(&mut self, channel: Opened<'_>, accept: &abi::Accept) -> Result<()> {
        let (id, own) = (
            self.channels.id(channel, accept.id)?,
            accept.parameters.given(),
        );
        let is_passive = own.is_some();
        self.manager.accept(&mut self.link, id, own)?;
        if is_passive {
            self.channels.set_uid(id, accept.uid);
        }
        Ok(())
    }

    fn reject(&mut self, channel: Opened<'_>, reject: &abi::Reject) -> Result<()> {
        let (id, data) = (
            self.channels.id(channel, reject.id)?,
            &reject.private_data[..reject.length.into()],
        );
        Ok(self
            .manager
            .reject(&mut self.link, id, reject.reason, data)?)
    }

    fn disconnect(&mut self, channel: Opened<'_>, id: u32) -> Result<()> {
        Ok(self
            .manager
            .disconnect(&mut self.link, self.channels.id(channel, id)?)?)
    }

    fn join(
        &mut self,
        channel: Opened<'_>,
        join: &abi::Join,
        response: &ProgramMemory,
    ) -> Result<()> {
        const SEND_ONLY: u16 = 1;
        require(join.flags <= SEND_ONLY, "there is no such way to join")?;
        let (id, group) = (
            self.channels.id(channel, join.id)?,
            join.address.address(join.size)?,
        );
        let membership = self
            .manager
            .join(&mut self.link, id, group, join.flags == SEND_ONLY)?;
        self.channels.add_membership(id, membership, join.uid);
        response.write(join.response, &membership)
    }

    fn leave(
        &mut self,
        channel: Opened<'_>,
        leave: &abi::IdAndValueWithReply,
        response: &ProgramMemory,
    ) -> Result<()> {
        let reported = self.channels.remove_membership(channel, leave.id)?;
        self.manager.leave(&mut self.link, leave.id);
        response.write(leave.response, &reported)
    }
}
