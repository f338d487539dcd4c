//! The system calls that a VMM may make. Each engine narrows this further with its own filter.
//!
//! Others fail with ENOSYS and do not kill, so that a newer C library falls back to an older call. Nothing
//! here makes a process, a namespace, a link, a device node or a connection.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors and files
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_ioctl, SYS_lseek, SYS_open, SYS_openat, SYS_close, SYS_close_range, SYS_dup, SYS_dup2, SYS_dup3,
    SYS_fcntl, SYS_stat, SYS_lstat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_access,
    SYS_faccessat, SYS_faccessat2, SYS_readlink, SYS_readlinkat, SYS_getcwd, SYS_getdents64, SYS_unlink, SYS_unlinkat,
    SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fallocate, SYS_pipe, SYS_pipe2,
    // Waiting and time
    SYS_futex, SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait,
    SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_signalfd4, SYS_timerfd_create, SYS_timerfd_settime,
    SYS_timerfd_gettime, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday,
    SYS_time, SYS_sched_yield, SYS_restart_syscall,
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_membarrier,
    SYS_memfd_create,
    // Sockets that it listens on
    SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg, SYS_shutdown,
    SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    // Itself
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_rt_sigsuspend,
    SYS_sigaltstack, SYS_tkill, SYS_tgkill, SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
    SYS_sched_getaffinity, SYS_getrusage, SYS_prlimit64, SYS_getrlimit, SYS_uname, SYS_sysinfo, SYS_getrandom,
    SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_arch_prctl, SYS_prctl, SYS_seccomp, SYS_execve, SYS_exit,
    SYS_exit_group,
];

fn when(argument: u8, test: SeccompCmpOp, value: c_int) -> Result<Vec<SeccompRule>> {
    let condition =
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())?;
    Ok(vec![SeccompRule::new(vec![condition])?])
}

fn install(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    matched: SeccompAction,
    otherwise: SeccompAction,
) -> Result<()> {
    let program = BpfProgram::try_from(SeccompFilter::new(rules, otherwise, matched, TargetArch::x86_64)?)?;
    Ok(seccompiler::apply_filter(&program)?)
}

pub fn apply(open_gives_stdin: bool) -> Result<()> {
    if open_gives_stdin {
        // "Error 0" is a success that returns descriptor 0. QEMU adds O_CLOEXEC to every other open.
        let bare_open = [(SYS_openat, when(2, SeccompCmpOp::Eq, O_RDWR)?)];
        install(bare_open.into(), SeccompAction::Errno(0), SeccompAction::Allow)?;
    }
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    rules.insert(
        SYS_clone,
        when(0, SeccompCmpOp::MaskedEq(CLONE_THREAD.cast_unsigned().into()), CLONE_THREAD)?,
    );
    rules.insert(SYS_socket, when(0, SeccompCmpOp::Eq, AF_UNIX)?);
    rules.insert(SYS_socketpair, when(0, SeccompCmpOp::Eq, AF_UNIX)?);
    install(rules, SeccompAction::Allow, SeccompAction::Errno(ENOSYS.cast_unsigned()))
}
