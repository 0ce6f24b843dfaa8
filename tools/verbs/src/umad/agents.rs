//! Which agent gets which datagram, and the requests that wait for an answer.

use std::collections::BTreeMap;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::abi::Header;
use super::mad::{self, COMMON_HEADER_SIZE, Mad, RESPONSE, RMPP_HEADER_END, SIZE};
use super::rmpp::{self, LONGEST_MESSAGE, Receiver, Role, Sender};
use crate::error::{Error, Result, require};

// The first three limits are Linux's.
const AGENTS_PER_NODE: u32 = 32;
const ACKNOWLEDGE_TIME: Duration = Duration::from_secs(2);
const ASSEMBLY_TIME: Duration = Duration::from_secs(40);
const MAX_SENDS: usize = 16384;
const MAX_ASSEMBLIES: usize = 256;
const CONNECTION_MANAGEMENT: u8 = 7;

#[derive(Clone, Copy, Default)]
pub(super) struct Agent {
    /// The open node that it belongs to, and its number there.
    pub(super) node: u32,
    pub(super) id: u32,
    pub(super) port: u8,
    pub(super) qp: u32,
    pub(super) class: u8,
    pub(super) class_version: u8,
    pub(super) oui: u32,
    /// The requests that it serves, with a bit for each method.
    pub(super) methods: u128,
    pub(super) has_rmpp: bool,
}

impl Agent {
    fn service(&self) -> (u8, u8, u8, u32) {
        let oui = if mad::has_oui(self.class) {
            self.oui
        } else {
            0
        };
        (self.port, self.class, self.class_version, oui)
    }
}

/// A datagram, with our port and the other end.
#[derive(Clone, Copy)]
pub(super) struct Datagram {
    pub(super) port: u8,
    pub(super) peer: Header,
    pub(super) mad: Mad,
}

impl Datagram {
    fn is_of_exchange(&self, other: &Self) -> bool {
        (self.port, self.peer.lid) == (other.port, other.peer.lid)
            && self.mad.is_same_transaction(&other.mad)
    }
}

/// What a program can read from an open node.
pub(super) struct Message {
    pub(super) node: u32,
    pub(super) header: Header,
    pub(super) bytes: Vec<u8>,
}

/// A message that waits for acknowledgements, or then for its answer.
struct Send {
    agent: u32,
    first: Datagram,
    segments: Option<Sender>,
    retries: u32,
    deadline: Duration,
}

impl Send {
    fn timeout(&self) -> Duration {
        Duration::from_millis(self.first.peer.timeout_ms.into())
    }

    fn transmit(&mut self, now: Duration, outbox: &mut Vec<Datagram>) {
        let patience = match &mut self.segments {
            Some(segments) if !segments.is_done() => {
                outbox.extend(
                    segments
                        .take_due()
                        .into_iter()
                        .map(|mad| Datagram { mad, ..self.first }),
                );
                let timeout = Some(self.timeout()).filter(|it| !it.is_zero());
                timeout.map_or(ACKNOWLEDGE_TIME, |it| it.min(ACKNOWLEDGE_TIME))
            }
            Some(_) => self.timeout(),
            None => {
                outbox.push(self.first);
                self.timeout()
            }
        };
        self.deadline = now + patience;
    }

    fn awaits(&self, answer: &Datagram) -> bool {
        self.first.port == answer.port
            && !self.first.mad.is_response()
            && self.first.mad.is_same_transaction(&answer.mad)
    }
}

struct Assembly {
    first: Datagram,
    receiver: Receiver,
    deadline: Duration,
}

#[derive(Default)]
pub(super) struct Agents {
    /// By the number that goes in the high half of each one's transaction IDs.
    all: BTreeMap<u32, Agent>,
    last_number: u32,
    sends: Vec<Send>,
    assemblies: Vec<Assembly>,
    pub(super) outbox: Vec<Datagram>,
    pub(super) inbox: Vec<Message>,
}

impl Agents {
    /// A random first number keeps out answers to an earlier owner of our LID.
    pub(super) fn new(random: u32) -> Self {
        Self {
            last_number: random >> 8,
            ..Self::default()
        }
    }

    fn find(&self, node: u32, id: u32) -> Result<(u32, Agent)> {
        let found = self
            .all
            .iter()
            .find(|(_, agent)| (agent.node, agent.id) == (node, id));
        (found.map(|(&number, &agent)| (number, agent)))
            .ok_or(Error::invalid("there is no such agent"))
    }

    /// Gives the agent its `id`.
    pub(super) fn register(&mut self, mut agent: Agent) -> Result<u32> {
        require(agent.qp <= 1, "an agent is on QP 0 or 1")?;
        require(
            agent.class == 0 || mad::is_subnet_class(agent.class) == (agent.qp == 0),
            "QP 0 is for subnet management, and QP 1 for the other classes",
        )?;
        require(
            !agent.has_rmpp || agent.class == 0 || mad::data_offset(agent.class).is_some(),
            "the class has no RMPP",
        )?;
        require(
            !mad::has_oui(agent.class) || agent.oui != 0,
            "a vendor's class needs its OUI",
        )?;
        let is_rival = |other: &Agent| {
            other.service() == agent.service() && other.methods & agent.methods != 0
        };
        require(
            !self.all.values().any(is_rival)
                && (agent.class != CONNECTION_MANAGEMENT || agent.methods == 0),
            "another agent serves one of those methods",
        )?;
        agent.id = (0..AGENTS_PER_NODE)
            .find(|&id| self.find(agent.node, id).is_err())
            .ok_or(Error::new(
                libc::ENOMEM,
                "an open node has at most 32 agents",
            ))?;
        self.last_number = self.last_number.wrapping_add(1);
        self.all.insert(self.last_number, agent);
        Ok(agent.id)
    }

    pub(super) fn unregister(&mut self, node: u32, id: u32) -> Result<()> {
        let (number, _) = self.find(node, id)?;
        self.all.remove(&number);
        self.sends.retain(|send| send.agent != number);
        Ok(())
    }

    pub(super) fn close(&mut self, node: u32) {
        self.all.retain(|_, agent| agent.node != node);
        self.sends.retain(|send| self.all.contains_key(&send.agent));
    }

    pub(super) fn send(
        &mut self,
        now: Duration,
        node: u32,
        peer: Header,
        message: &[u8],
    ) -> Result<()> {
        let ((number, agent), mut mad) = (self.find(node, peer.agent)?, Mad::of(message));
        let is_long = agent.has_rmpp && rmpp::role(&mad) != Role::None;
        let longest = if is_long { LONGEST_MESSAGE } else { SIZE };
        require(
            (RMPP_HEADER_END..=longest).contains(&message.len()),
            "the message is too short or too long",
        )?;
        require(
            mad::is_subnet_class(mad.class) == (agent.qp == 0),
            "the class is not for the agent's QP",
        )?;
        require(
            mad.depart(agent.port),
            "the directed route does not start at this port",
        )?;
        if self.sends.len() == MAX_SENDS {
            return Err(Error::new(
                libc::ENOMEM,
                "too many requests wait for answers",
            ));
        }
        if !mad.is_response() {
            mad.asker.set(number);
        }
        let first = Datagram {
            port: agent.port,
            peer,
            mad,
        };
        require(
            mad.is_response() || !self.sends.iter().any(|send| send.awaits(&first)),
            "a request with that transaction ID is outstanding",
        )?;
        // A requester that has asked again gets one answer.
        self.sends
            .retain(|send| !(send.first.mad.is_response() && send.first.is_of_exchange(&first)));
        let segments = is_long.then(|| Sender::new(mad, message));
        let mut send = Send {
            agent: number,
            first,
            segments,
            retries: peer.retries,
            deadline: now,
        };
        send.transmit(now, &mut self.outbox);
        if is_long || (peer.timeout_ms != 0 && !mad.is_response()) {
            self.sends.push(send);
        }
        Ok(())
    }

    fn recipient(&self, port: u8, mad: &Mad) -> Option<Agent> {
        if mad.is_response() {
            return self.all.get(&mad.asker.get()).copied();
        }
        let (class, class_version, oui) = (mad.class, mad.class_version, mad.oui());
        let service = Agent {
            port,
            class,
            class_version,
            oui,
            ..Agent::default()
        }
        .service();
        let serves = |agent: &&Agent| {
            agent.service() == service && agent.methods >> (mad.method & !RESPONSE) & 1 != 0
        };
        self.all.values().find(serves).copied()
    }

    /// Takes a datagram, and says whether it is any agent's.
    pub(super) fn receive(&mut self, now: Duration, datagram: Datagram) -> bool {
        let role = rmpp::role(&datagram.mad);
        let is_for = |send: &Send| send.segments.is_some() && send.first.is_of_exchange(&datagram);
        if let (Role::Acknowledgement | Role::End, Some(index)) =
            (&role, self.sends.iter().position(is_for))
        {
            self.continue_segments(
                now,
                index,
                (role == Role::Acknowledgement).then_some(&datagram.mad),
            );
            return true;
        }
        let Some(agent) = self.recipient(datagram.port, &datagram.mad) else {
            return false;
        };
        match role {
            Role::Data if agent.has_rmpp => self.assemble(now, agent, datagram),
            Role::Acknowledgement | Role::End if agent.has_rmpp => {}
            // An agent that does its own segmentation gets every segment.
            role => self.deliver(
                agent,
                &datagram,
                datagram.mad.as_bytes().into(),
                role != Role::None,
            ),
        }
        true
    }

    /// Sends more of a segmented message after an acknowledgement. `None`, for a stop or an abort, ends it.
    fn continue_segments(&mut self, now: Duration, index: usize, acknowledgement: Option<&Mad>) {
        let send = &mut self.sends[index];
        let awaits_answer = send.first.peer.timeout_ms != 0 && !send.first.mad.is_response();
        let Some((segments, acknowledgement)) = send.segments.as_mut().zip(acknowledgement) else {
            return drop(self.sends.remove(index));
        };
        if segments.acknowledge(acknowledgement) {
            send.retries = send.first.peer.retries;
        }
        match segments.is_done() && !awaits_answer {
            true => drop(self.sends.remove(index)),
            false => send.transmit(now, &mut self.outbox),
        }
    }

    fn assemble(&mut self, now: Duration, agent: Agent, segment: Datagram) {
        let answer = |mad| Datagram { mad, ..segment };
        if segment.mad.is_response() {
            let Some(request) = self.sends.iter_mut().find(|send| send.awaits(&segment)) else {
                return self
                    .outbox
                    .extend(rmpp::acknowledge_stray(&segment.mad).map(answer));
            };
            request.deadline = now + request.timeout();
        }
        let known = self
            .assemblies
            .iter()
            .position(|it| it.first.is_of_exchange(&segment));
        let is_start = segment.mad.segment == 1 && self.assemblies.len() < MAX_ASSEMBLIES;
        let Some(index) = known.or(is_start.then_some(self.assemblies.len())) else {
            return;
        };
        if known.is_none() {
            let (receiver, deadline) = (Receiver::default(), now + ASSEMBLY_TIME);
            self.assemblies.push(Assembly {
                first: segment,
                receiver,
                deadline,
            });
        }
        let receiver = &mut self.assemblies[index].receiver;
        self.outbox.extend(receiver.take(&segment.mad).map(answer));
        if receiver.is_complete {
            let Assembly {
                first, receiver, ..
            } = self.assemblies.remove(index);
            self.deliver(agent, &first, receiver.message, false);
        }
    }

    fn deliver(&mut self, agent: Agent, datagram: &Datagram, bytes: Vec<u8>, is_raw_segment: bool) {
        if datagram.mad.is_response() {
            match self.sends.iter().position(|send| send.awaits(datagram)) {
                Some(index) => drop(self.sends.remove(index)),
                None if is_raw_segment => {}
                None => return,
            }
        }
        let header = Header {
            agent: agent.id,
            ..datagram.peer
        };
        self.inbox.push(Message {
            node: agent.node,
            header,
            bytes,
        });
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        (self.sends.iter().map(|it| it.deadline))
            .chain(self.assemblies.iter().map(|it| it.deadline))
            .min()
    }

    /// Repeats what is due. A send that is out of retries comes back to its program.
    pub(super) fn expire(&mut self, now: Duration) {
        self.assemblies.retain(|assembly| assembly.deadline > now);
        self.sends.retain_mut(|send| {
            if send.deadline > now {
                return true;
            }
            let Some(retries) = send.retries.checked_sub(1) else {
                self.inbox.push(Message {
                    node: self.all[&send.agent].node,
                    header: Header {
                        status: libc::ETIMEDOUT as u32,
                        ..send.first.peer
                    },
                    bytes: send.first.mad.as_bytes()[..COMMON_HEADER_SIZE].into(),
                });
                return false;
            };
            send.retries = retries;
            send.segments.iter_mut().for_each(Sender::go_back);
            send.transmit(now, &mut self.outbox);
            true
        });
    }
}
