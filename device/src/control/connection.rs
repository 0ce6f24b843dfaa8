//! The server's end of one control connection. Nothing here blocks.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use ehca_mmio::hypercall::Opcode;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use serde::Serialize;

use super::protocol::{MAX_READ, MAX_REQUEST, Request, TRACE_KINDS, TraceFilter, TraceLine};
use crate::socket::outbox::Outbox;
use crate::{Subnet, Trace};

pub(crate) struct Connection {
    pub(crate) socket: UnixStream,
    input: Vec<u8>,
    outbox: Outbox,
    following: Option<Following>,
}

struct Following {
    trace: Trace,
    filter: TraceFilter,
    lost: u64,
}

impl Connection {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            input: Vec::new(),
            outbox: Outbox::default(),
            following: None,
        }
    }

    pub(crate) fn is_tracing(&self) -> bool {
        self.following.is_some()
    }

    /// Whether it needs another turn as soon as the socket has room.
    pub(crate) fn has_more(&self) -> bool {
        !self.outbox.is_empty() || self.input.contains(&b'\n')
    }

    /// Tells a client that there are too many.
    pub(crate) fn turn_away(mut self, limit: usize) {
        self.refuse(format!("the server already has {limit} control clients"));
    }

    /// Takes one turn, which answers one request at most. An error ends the connection.
    pub(crate) fn serve(&mut self, subnet: &Subnet) -> io::Result<()> {
        if !self.outbox.flush(&self.socket)? {
            return Ok(());
        }
        if !self.has_more() {
            self.receive()?;
        }
        if let Some(following) = &mut self.following {
            self.input.clear();
            following.forward(&mut self.outbox)?;
        } else if let Some(end) = self.input.iter().position(|&byte| byte == b'\n') {
            let request = serde_json::from_slice(&self.input[..end]);
            self.input.drain(..=end);
            let answered = request
                .map_err(|error| format!("the request is not one of this version's: {error}"))
                .and_then(|request| self.answer(subnet, request));
            if let Err(reason) = answered {
                push_line(&mut self.outbox, &Err::<(), _>(reason))?;
            }
        } else if self.input.len() == MAX_REQUEST {
            self.refuse(format!("a request may have {MAX_REQUEST} bytes"));
            return Err(ErrorKind::InvalidData.into());
        }
        self.outbox.flush(&self.socket).map(drop)
    }

    fn receive(&mut self) -> io::Result<()> {
        let room = &mut [0; MAX_REQUEST][self.input.len()..];
        match recv(&self.socket, &mut *room, RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok((count, _)) => self.input.extend(&room[..count]),
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn refuse(&mut self, reason: String) {
        _ = push_line(&mut self.outbox, &Err::<(), _>(reason));
        _ = self.outbox.flush(&self.socket);
    }

    fn answer(&mut self, subnet: &Subnet, request: Request) -> Result<(), String> {
        let find = |index| {
            subnet
                .adapter(index)
                .ok_or(format!("there is no adapter {index}"))
        };
        let text = |error: crate::Error| error.to_string();
        match request {
            Request::Status => self.succeed(subnet.status()),
            Request::Inject(fault) => self.succeed(subnet.inject(fault).map_err(text)?),
            Request::ClearFaults => {
                subnet.clear_faults();
                self.succeed(())
            }
            Request::SetLink { adapter, port, up } => {
                subnet.set_link(adapter, port, up).map_err(text)?;
                self.succeed(())
            }
            Request::Load {
                adapter,
                bar,
                offset,
            } => self.succeed(find(adapter)?.load(bar, offset)),
            Request::Store {
                adapter,
                bar,
                offset,
                value,
            } => {
                find(adapter)?.store(bar, offset, value);
                self.succeed(())
            }
            Request::Hypercall {
                adapter,
                opcode,
                args,
            } => {
                let reply = find(adapter)?.hypercall(Opcode(opcode), args);
                self.succeed((reply.code.0, reply.outputs))
            }
            Request::ReadMemory {
                adapter,
                address,
                length,
            } => {
                if length > MAX_READ {
                    return Err(format!("a request may read {MAX_READ} bytes"));
                }
                let mut data = vec![0; length];
                find(adapter)?
                    .read_memory(address, &mut data)
                    .map_err(text)?;
                self.succeed(data)
            }
            Request::Dump {
                adapter,
                kind,
                number,
            } => self.succeed(find(adapter)?.dump(kind, number).map_err(text)?),
            Request::Trace(filter) => {
                if let Some(kind) = filter
                    .kinds
                    .iter()
                    .find(|kind| !TRACE_KINDS.contains(&kind.as_str()))
                {
                    return Err(format!("{kind:?} is not one of {}", TRACE_KINDS.join(", ")));
                }
                let trace = subnet.trace();
                self.following = Some(Following {
                    trace,
                    filter,
                    lost: 0,
                });
                self.succeed(())
            }
        }
    }

    fn succeed(&mut self, value: impl Serialize) -> Result<(), String> {
        push_line(&mut self.outbox, &Ok::<_, ()>(value)).map_err(|error| {
            self.outbox.bytes.clear();
            error.to_string()
        })
    }
}

impl Following {
    fn forward(&mut self, outbox: &mut Outbox) -> io::Result<()> {
        for event in self
            .trace
            .take()
            .iter()
            .filter(|event| self.filter.matches(event))
        {
            let (text, json) = (event.to_string(), serde_json::to_value(event)?);
            push_line(outbox, &TraceLine::Event { text, json })?;
        }
        let lost = self.trace.lost();
        if lost > self.lost {
            push_line(outbox, &TraceLine::Lost(lost - self.lost))?;
            self.lost = lost;
        }
        Ok(())
    }
}

fn push_line(outbox: &mut Outbox, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut outbox.bytes, value)?;
    outbox.bytes.push(b'\n');
    Ok(())
}
