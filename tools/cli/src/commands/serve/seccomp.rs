//! The system calls that `ehca serve` may make once its sockets and files are open.
//!
//! Any other fails with EPERM. So the server cannot open a file, make a socket, start a program or
//! a thread, signal or read another process, or make memory executable. A filter cannot look at a
//! path, so Landlock keeps the removal of files to the sockets' directory.

use std::collections::BTreeMap;
use std::path::Path;

use landlock::{AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

#[rustfmt::skip]
const ALLOWED: &[libc::c_long] = &[
    // Sockets and the event loop.
    libc::SYS_accept4, libc::SYS_getsockopt, libc::SYS_getpeername,
    libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_sendto,
    libc::SYS_shutdown, libc::SYS_epoll_ctl, libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2,
    libc::SYS_ppoll, libc::SYS_sched_yield, libc::SYS_clock_gettime, libc::SYS_futex,
    // Descriptors that are already open, or that a client passes.
    libc::SYS_read, libc::SYS_write, libc::SYS_writev, libc::SYS_pread64, libc::SYS_pwrite64,
    libc::SYS_preadv, libc::SYS_pwritev, libc::SYS_lseek, libc::SYS_close, libc::SYS_fstat,
    libc::SYS_fstatfs, libc::SYS_newfstatat, libc::SYS_statx, libc::SYS_readlinkat,
    // Interrupts.
    libc::SYS_memfd_create, libc::SYS_io_setup, libc::SYS_io_submit, libc::SYS_io_getevents,
    // Memory, and the guard against a client's file shrinking.
    libc::SYS_brk, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_madvise, libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack,
    // The handshake.
    libc::SYS_getrandom, libc::SYS_geteuid,
    // Removing the sockets, and leaving.
    libc::SYS_unlinkat, libc::SYS_getpid, libc::SYS_gettid, libc::SYS_restart_syscall,
    libc::SYS_exit, libc::SYS_exit_group,
    #[cfg(target_arch = "x86_64")] libc::SYS_unlink,
    #[cfg(target_arch = "x86_64")] libc::SYS_readlink,
];

/// Only a server that speaks RoCE may call `sendmsg`.
pub(super) fn confine_calls(speaks_roce: bool) -> anyhow::Result<()> {
    Ok(seccompiler::apply_filter_all_threads(&filter(
        speaks_roce,
    )?)?)
}

/// It binds this thread and those that start later. It does nothing on a kernel without Landlock.
pub(super) fn confine_removal(directory: &Path) -> anyhow::Result<()> {
    let sockets = PathBeneath::new(PathFd::new(directory)?, AccessFs::RemoveFile);
    let status = Ruleset::default()
        .handle_access(AccessFs::RemoveFile | AccessFs::RemoveDir)?
        .create()?
        .add_rule(sockets)?
        .restrict_self()?;
    log::debug!("Landlock: {:?}", status.ruleset);
    Ok(())
}

fn filter(speaks_roce: bool) -> anyhow::Result<BpfProgram> {
    let only_if = |argument, comparison, value: i32| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64)?;
        SeccompRule::new(vec![condition]).map(|rule| vec![rule])
    };
    let not_executable = only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?;
    let own_pid = std::process::id().cast_signed();
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    rules.extend([
        (libc::SYS_mmap, not_executable.clone()),
        (libc::SYS_mprotect, not_executable),
        (
            libc::SYS_fcntl,
            only_if(1, SeccompCmpOp::Eq, libc::F_GETFD)?,
        ),
        (libc::SYS_tgkill, only_if(0, SeccompCmpOp::Eq, own_pid)?),
    ]);
    rules.extend(speaks_roce.then(|| (libc::SYS_sendmsg, Vec::new())));
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let machine = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, machine)?;
    Ok(filter.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::ErrorKind::PermissionDenied;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;
    use std::thread;

    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    use rustix::process::{getpid, test_kill_process};

    use super::*;

    #[test]
    fn a_filtered_thread_is_refused_what_the_server_must_not_do() {
        let (filter, own_pid) = (filter(true).unwrap(), getpid());
        let attempt = move || {
            seccompiler::apply_filter(&filter).unwrap();
            // SAFETY: the kernel chooses the address.
            let code = unsafe {
                mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::EXEC, MapFlags::PRIVATE)
            };
            [
                File::open("/dev/null").err(),
                UnixDatagram::unbound().err(),
                Command::new("true").status().err(),
                thread::Builder::new().spawn(|| ()).err(),
                test_kill_process(own_pid).err().map(Into::into),
                code.err().map(Into::into),
            ]
            .map(|error| error.map(|error| error.kind()))
        };
        let outcomes = thread::spawn(attempt).join().unwrap();
        assert_eq!(outcomes, [Some(PermissionDenied); 6]);
    }

    #[test]
    #[ignore = "needs a kernel with Landlock"]
    fn only_files_in_the_sockets_directory_can_be_removed() {
        let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let files = (directories.each_ref()).map(|directory| directory.path().join("file"));
        files.iter().for_each(|file| fs::write(file, "").unwrap());
        let attempt = || {
            confine_removal(directories[0].path()).unwrap();
            files.map(|file| fs::remove_file(file).map_err(|error| error.kind()))
        };
        let outcomes = thread::scope(|scope| scope.spawn(attempt).join().unwrap());
        assert_eq!(outcomes, [Ok(()), Err(PermissionDenied)]);
    }
}
