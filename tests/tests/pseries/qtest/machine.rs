//! A pseries machine with no guest, driven through QEMU's qtest protocol.

use std::fs;
use std::path::Path;
use std::process::Command;

use ehca_mmio::hypercall::{Opcode, ReturnCode};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::host::{Process, QEMU, eventually};
use crate::monitor::Monitor;

pub(super) const SHARED_MEMORY: [&str; 4] = [
    "-object",
    "memory-backend-memfd,id=ram,size=256M,share=on",
    "-machine",
    "memory-backend=ram",
];

/// Where the firmware keeps register `n` of a hypercall. Register 0 is set while one is due.
const fn saved(n: u32) -> u32 {
    0x2000 + 8 * n
}

/// qtest cannot make a hypercall, so this firmware makes one whenever memory asks for it.
fn firmware() -> Vec<u8> {
    const ENTRY: usize = 0x100;
    const CMPDI_R0_0: u32 = 0x2c20_0000;
    const BEQ_TWO_BACK: u32 = 0x4182_fff8;
    const SYNC: u32 = 0x7c00_04ac;
    const SC_1: u32 = 0x4400_0022;
    const LI_R0_0: u32 = 0x3800_0000;
    const BA_ENTRY: u32 = 0x4800_0002 | ENTRY as u32;
    let load = |n: u32| 0xe800_0000 | n << 21 | saved(n);
    let store = |n: u32| 0xf800_0000 | n << 21 | saved(n);

    let mut code = vec![0; ENTRY / 4];
    code.extend([load(0), CMPDI_R0_0, BEQ_TWO_BACK, SYNC]);
    code.extend((3..=12).map(load).chain([SC_1]).chain((3..=12).map(store)));
    code.extend([SYNC, LI_R0_0, store(0), BA_ENTRY]);
    code.into_iter().flat_map(u32::to_be_bytes).collect()
}

pub(super) fn qemu(device: &Value) -> Command {
    let mut command = Command::new(&*QEMU);
    command
        .args([
            "-machine",
            "pseries,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off",
        ])
        .args([
            "-accel",
            "tcg",
            "-m",
            "256M",
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
        ])
        .args(["-device", &device.to_string()]);
    command
}

pub(super) fn device(dir: &Path) -> Value {
    json!({ "driver": "spapr-ehca", "socket": dir.join("hca0.sock") })
}

pub(super) struct Machine {
    qtest: Process,
    pub(super) monitor: Monitor,
    pub(super) dir: TempDir,
}

impl Machine {
    pub(super) fn start(device: &Value) -> Self {
        Self::start_with(device, &[])
    }

    pub(super) fn start_with(device: &Value, options: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("firmware"), firmware()).unwrap();
        let mut qtest = Process::start(
            qemu(device)
                .args(SHARED_MEMORY)
                .args(options)
                .args([
                    "-bios",
                    "./firmware",
                    "-qtest",
                    "stdio",
                    "-qtest-log",
                    "none",
                ])
                .args(["-qmp", "unix:monitor,server=on,wait=off"])
                .current_dir(&dir),
        );
        qtest.write_line("endianness");
        assert_eq!(qtest.read_line(), "OK big");
        let monitor = Monitor::connect(&dir.path().join("monitor"));
        Self {
            qtest,
            monitor,
            dir,
        }
    }

    pub(super) fn device_tree(&mut self) -> Vec<u8> {
        self.monitor.run("dumpdtb", json!({ "filename": "tree" }));
        fs::read(self.dir.path().join("tree")).unwrap()
    }

    fn ask(&mut self, request: &str) -> String {
        self.qtest.write_line(request);
        let answer = self.qtest.read_line();
        answer
            .strip_prefix("OK")
            .expect(&answer)
            .trim_start_matches(" 0x")
            .into()
    }

    pub(super) fn load(&mut self, address: u64) -> u64 {
        u64::from_str_radix(&self.ask(&format!("readq {address}")), 16).unwrap()
    }

    pub(super) fn store(&mut self, address: u64, value: u64) {
        self.ask(&format!("writeq {address} {value}"));
    }

    pub(super) fn read(&mut self, address: u64, size: usize) -> Vec<u8> {
        let hex = self.ask(&format!("read {address} {size}"));
        (0..size)
            .map(|at| u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap())
            .collect()
    }

    pub(super) fn write(&mut self, address: u64, data: &[u8]) {
        let hex: String = data.iter().map(|byte| format!("{byte:02x}")).collect();
        self.ask(&format!("write {address} {} 0x{hex}", data.len()));
    }

    /// Gives the return code, and all registers by number.
    pub(super) fn hypercall(&mut self, opcode: Opcode, args: &[u64]) -> (ReturnCode, [u64; 13]) {
        let mut registers = [0; 13];
        registers[3] = opcode.0;
        registers[4..][..args.len()].copy_from_slice(args);
        self.write(saved(0).into(), &registers.map(u64::to_be_bytes).concat());
        self.store(saved(0).into(), 1);
        eventually("the hypercall", || self.load(saved(0).into()) == 0);
        let registers = std::array::from_fn(|n| self.load(saved(n as u32).into()));
        (ReturnCode(registers[3] as i64), registers)
    }

    /// Sends an interrupt source to the first CPU, and lets that CPU see it.
    pub(super) fn route_interrupt(&mut self, source: u64) {
        const H_CPPR: Opcode = Opcode(0x68);
        const ARGUMENTS: u64 = 0x3000;
        let (server, priority) = (0, 5);
        self.write(
            ARGUMENTS,
            &[source as u32, server, priority]
                .map(u32::to_be_bytes)
                .concat(),
        );
        self.ask(&format!("rtas ibm,set-xive 3 {ARGUMENTS} 1 {ARGUMENTS}"));
        assert_eq!(
            self.read(ARGUMENTS, 4),
            [0; 4],
            "XICS refused source {source:#x}"
        );
        self.hypercall(H_CPPR, &[0xff]);
    }

    /// Accepts the pending interrupt, and gives its source; 0 if there is none.
    pub(super) fn accept_interrupt(&mut self) -> u64 {
        const H_XIRR: Opcode = Opcode(0x74);
        self.hypercall(H_XIRR, &[]).1[4] & 0xff_ffff
    }
}
