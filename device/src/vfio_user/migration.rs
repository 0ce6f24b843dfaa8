//! The device features of vfio-user: the migration states with their data, and the DMA log.

use std::sync::Arc;

use rustix::io::Errno;
use vfio_bindings::bindings::vfio::{
    VFIO_DEVICE_FEATURE_DMA_LOGGING_REPORT as LOGGING_REPORT,
    VFIO_DEVICE_FEATURE_DMA_LOGGING_START as LOGGING_START,
    VFIO_DEVICE_FEATURE_DMA_LOGGING_STOP as LOGGING_STOP, VFIO_DEVICE_FEATURE_GET as GET,
    VFIO_DEVICE_FEATURE_MASK, VFIO_DEVICE_FEATURE_MIG_DEVICE_STATE as DEVICE_STATE,
    VFIO_DEVICE_FEATURE_MIGRATION as MIGRATION, VFIO_DEVICE_FEATURE_PROBE as PROBE,
    VFIO_DEVICE_FEATURE_SET as SET, VFIO_MIGRATION_STOP_COPY,
};
use zerocopy::IntoBytes;

use super::protocol::{
    DeviceState, Feature, LoggingControl, LoggingRange, LoggingReport, MAX_BULK, MigrationData,
    Refusal, require_room, split,
};
use crate::error::Error;
use crate::memory::DirtyLog;
use crate::pci::PciFunction;
use crate::saved::MAX_SIZE;

const STOP: u32 = 1;
const RUNNING: u32 = 2;
const STOP_COPY: u32 = 3;
const RESUMING: u32 = 4;

/// A transition that fails leaves the device in STOP, so ERROR is never entered.
#[derive(Default)]
enum State {
    #[default]
    Running,
    Stop,
    StopCopy {
        saved: Vec<u8>,
        sent: usize,
    },
    Resuming(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Migration {
    state: State,
    log: Option<Arc<DirtyLog>>,
}

fn refusal(error: Error) -> Refusal {
    match error {
        Error::IdentityInUse(_) => Refusal::new(Errno::BUSY, error),
        _ => Refusal::invalid(error),
    }
}

impl Migration {
    pub(super) fn is_resuming(&self) -> bool {
        matches!(self.state, State::Resuming(_))
    }

    /// Follows a reset of the function, which has ended any stop. The log goes on.
    pub(super) fn reset(&mut self) {
        self.state = State::Running;
    }

    pub(super) fn feature(
        &mut self,
        function: &PciFunction,
        (request, data): (Feature, &[u8]),
        out: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let feature = request.flags & VFIO_DEVICE_FEATURE_MASK;
        let methods = request.flags & !(VFIO_DEVICE_FEATURE_MASK | PROBE);
        let supported = match feature {
            MIGRATION | LOGGING_REPORT => GET,
            DEVICE_STATE => GET | SET,
            LOGGING_START | LOGGING_STOP => SET,
            _ => return Err(Refusal::new(Errno::NOTSUP, "unknown feature")),
        };
        let is_probe = request.flags & PROBE != 0;
        if methods & !supported != 0 || !(is_probe || methods.is_power_of_two()) {
            return Err(Refusal::invalid("the feature does not have that method"));
        }
        if methods == GET && !is_probe {
            let data = self.get(feature, request.argsz, data)?;
            let argsz = size_of::<Feature>() + data.len();
            require_room(request.argsz, argsz)?;
            let argsz = argsz as u32;
            out.extend(Feature { argsz, ..request }.as_bytes());
            out.extend(data);
            return Ok(());
        }
        require_room(request.argsz, size_of::<Feature>() + data.len())?;
        let mut echo = data.to_vec();
        match feature {
            _ if is_probe => {}
            DEVICE_STATE => self.enter(function, split::<DeviceState>(data)?.0.state)?,
            LOGGING_START => self.start_logging(function, &mut echo)?,
            _ => self.set_log(function, None),
        }
        out.extend(request.as_bytes());
        out.extend(echo);
        Ok(())
    }

    fn get(&self, feature: u32, argsz: u32, data: &[u8]) -> Result<Vec<u8>, Refusal> {
        Ok(match feature {
            MIGRATION => u64::from(VFIO_MIGRATION_STOP_COPY).as_bytes().into(),
            DEVICE_STATE => {
                let (state, data_fd) = (self.number(), u32::MAX);
                DeviceState { state, data_fd }.as_bytes().into()
            }
            _ => self.report(argsz, split(data)?.0)?,
        })
    }

    fn number(&self) -> u32 {
        match self.state {
            State::Running => RUNNING,
            State::Stop => STOP,
            State::StopCopy { .. } => STOP_COPY,
            State::Resuming(_) => RESUMING,
        }
    }

    /// Every path between two states leads through STOP.
    fn enter(&mut self, function: &PciFunction, wanted: u32) -> Result<(), Refusal> {
        if !(STOP..=RESUMING).contains(&wanted) {
            return Err(Refusal::invalid(format!(
                "there is no migration state {wanted}"
            )));
        } else if wanted == self.number() {
            return Ok(());
        }
        function.stop();
        if let State::Resuming(saved) = std::mem::replace(&mut self.state, State::Stop) {
            function.restore(&saved).map_err(refusal)?;
        }
        self.state = match wanted {
            RUNNING => function.start().map(|()| State::Running),
            STOP_COPY => (function.save()).map(|saved| State::StopCopy { saved, sent: 0 }),
            RESUMING => Ok(State::Resuming(Vec::new())),
            _ => Ok(State::Stop),
        }
        .map_err(refusal)?;
        Ok(())
    }

    pub(super) fn read(
        &mut self,
        request: MigrationData,
        out: &mut Vec<u8>,
    ) -> Result<(), Refusal> {
        let State::StopCopy { saved, sent } = &mut self.state else {
            return Err(Refusal::invalid("state is read only in STOP_COPY"));
        };
        // A shorter reply would mean that the state has ended.
        if request.size as usize > MAX_BULK {
            return Err(Refusal::invalid(format!(
                "a read may have {MAX_BULK} bytes"
            )));
        }
        let data = &saved[*sent..saved.len().min(*sent + request.size as usize)];
        let argsz = size_of::<MigrationData>() + data.len();
        require_room(request.argsz, argsz)?;
        let (argsz, size) = (argsz as u32, data.len() as u32);
        out.extend(MigrationData { argsz, size }.as_bytes());
        out.extend(data);
        *sent += data.len();
        Ok(())
    }

    pub(super) fn write(&mut self, (request, data): (MigrationData, &[u8])) -> Result<(), Refusal> {
        let State::Resuming(saved) = &mut self.state else {
            return Err(Refusal::invalid("state is written only in RESUMING"));
        };
        if data.len() != request.size as usize {
            return Err(Refusal::invalid(
                "a write's size differs from its data's length",
            ));
        }
        if saved.len() + data.len() > MAX_SIZE || saved.try_reserve(data.len()).is_err() {
            let reason = "the state is larger than the server can take";
            return Err(Refusal::new(Errno::FBIG, reason));
        }
        saved.extend(data);
        Ok(())
    }

    /// All writes are logged, whatever the ranges. The reply gives the page size that the log has.
    fn start_logging(&mut self, function: &PciFunction, data: &mut [u8]) -> Result<(), Refusal> {
        let (control, ranges) = split::<LoggingControl>(data)?;
        if ranges.len() / size_of::<LoggingRange>() < control.ranges as usize {
            return Err(Refusal::invalid("the message is too short"));
        }
        let log = self.log.clone().unwrap_or_default();
        self.set_log(function, Some(log));
        let page_size = DirtyLog::PAGE_SIZE;
        let control = LoggingControl {
            page_size,
            ..control
        };
        data[..size_of_val(&control)].copy_from_slice(control.as_bytes());
        Ok(())
    }

    pub(super) fn set_log(&mut self, function: &PciFunction, log: Option<Arc<DirtyLog>>) {
        function.adapter().set_dirty_log(log.clone());
        self.log = log;
    }

    /// A report clears what it names, so everything is checked first.
    fn report(&self, argsz: u32, request: LoggingReport) -> Result<Vec<u8>, Refusal> {
        let log = (self.log.as_ref()).ok_or_else(|| Refusal::invalid("DMA is not being logged"))?;
        let (first, unit) = (request.address, request.page_size);
        let last = (request
            .length
            .checked_sub(1)
            .and_then(|rest| first.checked_add(rest)))
        .filter(|_| unit.is_power_of_two())
        .ok_or_else(|| Refusal::invalid("a bad range or page size for a report"))?;
        let size = 8 * ((last - first) / unit / 64 + 1);
        if size > MAX_BULK as u64 {
            return Err(Refusal::invalid(format!(
                "a bitmap may have {MAX_BULK} bytes"
            )));
        }
        require_room(
            argsz,
            size_of::<Feature>() + size_of_val(&request) + size as usize,
        )?;
        Ok([request.as_bytes(), log.take(first, last, unit).as_bytes()].concat())
    }
}
