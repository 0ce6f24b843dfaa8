//! The rules that completions and memory must obey.

use ehca_driver::*;

use crate::keys::Loan;
use crate::world::{End, Message, Owner, Request, Seen, Weather, World};

impl World {
    pub(crate) fn poll(&mut self) -> Result<()> {
        for host in 0..self.hosts.len() {
            while let Some(completion) = self.hosts[host].cq.poll()? {
                self.history.push(Seen::Completion(completion));
                let is_its_end = |end: &End| end.host == host && end.qp.number() == completion.qp;
                let end = self.ends.iter().position(is_its_end).unwrap();
                if completion.status != Status::SUCCESS {
                    assert_eq!(self.weather, Weather::Storm, "needless {completion:?}");
                    assert_eq!(self.ends[end].qp.state()?, QpState::ERR);
                    self.ends[end].failed = true;
                } else {
                    assert!(!self.ends[end].failed, "after an error: {completion:?}");
                }
                match completion.is_receive() {
                    true => self.check_receive(end, &completion),
                    false => self.check_send(end, &completion),
                }
            }
            while let Some(event) = self.hosts[host].context.next_event()? {
                self.history.push(Seen::Event(event));
            }
        }
        for end in &self.ends {
            let attributes = end.qp.query()?;
            self.history
                .push(Seen::Psns(attributes.send_psn, attributes.receive_psn));
        }
        Ok(())
    }

    /// Requests complete once and in order, and only unsignalled successes are skipped.
    fn check_send(&mut self, end: usize, completion: &Completion) {
        let request = loop {
            let request = self.ends[end].requests.pop_front();
            let request = request.unwrap_or_else(|| panic!("nothing asked for {completion:?}"));
            if request.id == completion.id {
                break request;
            }
            assert!(!request.signalled, "{completion:?} overtook {}", request.id);
            self.record_success(end, request);
        };
        assert_eq!(completion.operation, request.operation);
        match completion.status {
            Status::SUCCESS => {
                assert!(request.signalled, "nothing asked for {completion:?}");
                return self.record_success(end, request);
            }
            Status::RETRY_EXCEEDED | Status::RNR_RETRY_EXCEEDED | Status::FLUSHED => {}
            status => assert!(
                request.doomed && status == Status::REMOTE_ACCESS,
                "{status}"
            ),
        }
        self.tally.failed += 1;
        self.record_doubt(request);
    }

    fn record_success(&mut self, end: usize, request: Request) {
        assert!(!request.doomed, "request {} passed a bad key", request.id);
        self.tally.succeeded += 1;
        if let Loan::Posted { id, key } = self.loan_of(end)
            && id == request.id
        {
            self.set_loan(end, Loan::Valid(key));
        }
        self.ends[end].confirmed = request.messages;
        if let Some((at, expected)) = &request.fetched {
            let buffer = &self.hosts[self.ends[end].host].buffer;
            let found = buffer.to_vec(*at..at + expected.len());
            assert!(
                found == *expected,
                "{} {} fetched wrong data",
                request.operation,
                request.id
            );
        }
        if !self.is_exact(end) {
            self.record_doubt(request);
        }
    }

    /// The request may have been carried out wholly, partly or not at all.
    fn record_doubt(&mut self, request: Request) {
        for (host, range) in request.changes {
            self.hosts[host].unknown.push(range);
        }
    }

    /// A receive completes once, and holds the next message; on a lossy path, any whole message.
    fn check_receive(&mut self, end: usize, completion: &Completion) {
        let queue = &mut self.queues[self.ends[end].receives];
        let place = queue
            .posted
            .iter()
            .position(|range| range.start as u64 == completion.id);
        let place = place.unwrap_or_else(|| panic!("no receive was posted for {completion:?}"));
        assert!(
            place == 0 || matches!(queue.owner, Owner::Shared(_)),
            "out of order"
        );
        let range = queue.posted.remove(place).unwrap();
        queue.free.push(range.clone());
        if completion.status == Status::RECEIVE_ACCESS {
            return assert!(self.ends[end ^ 1].doomed, "no key was bad");
        }
        if completion.status != Status::SUCCESS {
            return assert_eq!(completion.status, Status::RECEIVE_FLUSHED);
        }

        let skipped = if self.ends[end].address.is_some() {
            GRH_SPACE
        } else {
            0
        };
        let length = completion.length as usize - skipped;
        let stored = if completion.operation == Operation::RECV {
            length
        } else {
            0
        };
        let start = range.start + skipped;
        let message = Message {
            operation: completion.operation,
            immediate: completion.immediate,
            invalidated: completion.invalidated,
            length,
            data: self.hosts[queue.host].buffer.to_vec(start..start + stored),
        };
        let sender = &self.ends[end ^ 1];
        let is_expected = match self.is_exact(end ^ 1) {
            true => sender.sent.get(sender.delivered) == Some(&message),
            false => sender.sent.contains(&message),
        };
        assert!(is_expected, "the wrong message arrived: {completion:?}");
        self.ends[end ^ 1].delivered += 1;
        self.tally.received += 1;
        if let Some(key) = completion.invalidated {
            assert_eq!(self.loan_of(end), Loan::Returning(key));
            self.set_loan(end, Loan::None);
            self.tally.keys_returned += 1;
        }
    }

    /// Whether a stock eHCA has failed this end, and so completes nothing more.
    fn is_silent(&self, end: &End) -> Result<bool> {
        let flushes = self.hosts[end.host].has(Features::FLUSH_COMPLETIONS);
        Ok(!flushes && end.qp.state()? == QpState::ERR)
    }

    pub(crate) fn is_finished(&self) -> Result<bool> {
        for end in &self.ends {
            if !end.requests.is_empty() && !self.is_silent(end)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn check_outcome(&mut self) -> Result<()> {
        for index in 0..self.ends.len() {
            let end = &self.ends[index];
            assert!(
                !self.is_exact(index) || end.delivered >= end.confirmed,
                "a message is lost"
            );
            if end.qp.state()? == QpState::ERR {
                assert_eq!(self.weather, Weather::Storm);
                let queue = &self.queues[end.receives];
                let must_flush = !self.is_silent(end)? && matches!(queue.owner, Owner::End(_));
                assert!(
                    !must_flush || queue.posted.is_empty(),
                    "receives are not flushed"
                );
            }
            for request in std::mem::take(&mut self.ends[index].requests) {
                self.record_doubt(request);
            }
        }
        for (index, host) in self.hosts.iter().enumerate() {
            let mut found = host.buffer.to_vec(..host.image.len());
            for range in &host.unknown {
                found[range.clone()].copy_from_slice(&host.image[range.clone()]);
            }
            let differs = || found.iter().zip(&host.image).position(|(a, b)| a != b);
            assert!(
                found == host.image,
                "adapter {index}'s memory differs at {:?}",
                differs()
            );
            let mistakes = host.context.adapter().unwrap().mistakes();
            assert!(mistakes.is_empty(), "{}", mistakes[0]);
        }
        self.tally.faults_fired = self.faults.iter().map(|&id| self.subnet.fired(id)).sum();
        Ok(())
    }
}
