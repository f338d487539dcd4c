//! The new process, from `clone3` to `execve`.
//!
//! The standard library cannot start a process inside a cgroup; moving it afterwards waits for an RCU grace
//! period, and `fork` copies page tables. Here the child shares the agent's memory until `execve`, as with
//! `vfork`, but the agent does not wait for it, since the cgroup may be frozen. So the child runs beside the
//! agent: it reads only its plan, and makes raw system calls, which touch no thread-local `errno`.

use std::arch::asm;
use std::cell::UnsafeCell;
use std::ffi::{CString, c_char};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A null-terminated array of C strings.
pub struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    pub fn new(owned: Vec<CString>) -> Self {
        Self {
            pointers: owned.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect(),
            _owned: owned,
        }
    }
}

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy)]
pub enum Step {
    Prepare,
    ChangeDirectory,
    Execute,
}

#[repr(align(16))]
struct Stack(#[expect(dead_code, reason = "only the child's stack pointer refers to it")] [u8; 8192]);

pub struct Plan {
    stdio: [RawFd; 3],
    terminal: bool,
    credentials: Option<Credentials>,
    cwd: Option<CString>,
    /// The paths to try, in order.
    candidates: Vec<CString>,
    args: Strings,
    env: Strings,
    stack: Box<MaybeUninit<UnsafeCell<Stack>>>,
    step: AtomicU8,
    errno: AtomicI32,
}

impl Plan {
    pub fn new(
        stdio: [RawFd; 3],
        terminal: bool,
        credentials: Option<Credentials>,
        cwd: Option<CString>,
        candidates: Vec<CString>,
        args: Strings,
        env: Strings,
    ) -> Box<Self> {
        let (stack, step, errno) = (Box::new_uninit(), AtomicU8::new(0), AtomicI32::new(0));
        Box::new(Self { stdio, terminal, credentials, cwd, candidates, args, env, stack, step, errno })
    }

    /// Why the program never ran. Meaningful once the child has exited.
    pub fn failure(&self) -> Option<(Step, i32)> {
        let steps = [Step::Prepare, Step::ChangeDirectory, Step::Execute];
        let errno = self.errno.load(Ordering::Acquire);
        (errno != 0).then(|| (steps[usize::from(self.step.load(Ordering::Relaxed))], errno))
    }

    /// # Safety
    /// Call it once. The plan must neither move nor drop until the child has exited.
    pub unsafe fn start(&self, cgroup: BorrowedFd<'_>) -> io::Result<i32> {
        let arguments = libc::clone_args {
            flags: libc::CLONE_VM as u64 | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP,
            exit_signal: libc::SIGCHLD as u64,
            stack: self.stack.as_ptr() as u64,
            stack_size: size_of::<Stack>() as u64,
            cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
            pidfd: 0,
            child_tid: 0,
            parent_tid: 0,
            tls: 0,
            set_tid: 0,
            set_tid_size: 0,
        };
        let result: i64;
        // SAFETY: the child resumes on the plan's own aligned stack and enters a function that never returns,
        // so it touches none of this frame. The parent sees an ordinary system call.
        unsafe {
            asm!(
                "syscall",
                "test eax, eax",
                "jnz 2f",
                "mov rdi, r12",
                "call {child}",
                "2:",
                child = sym child,
                inlateout("rax") libc::SYS_clone3 => result,
                in("rdi") &arguments,
                in("rsi") size_of::<libc::clone_args>(),
                in("r12") self,
                out("rcx") _,
                out("r11") _,
            );
        }
        let result = i32::try_from(result).map_err(io::Error::other)?;
        if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
    }
}

/// # Safety
/// The arguments must be what that system call expects.
unsafe fn syscall(number: i64, [a, b, c, d]: [usize; 4]) -> Result<(), i32> {
    let result: i64;
    // SAFETY: the x86-64 system call convention; the rest is the caller's.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            out("rcx") _, out("r11") _, options(nostack));
    }
    if result < 0 { Err(i32::try_from(-result).unwrap_or(libc::EIO)) } else { Ok(()) }
}

extern "C" fn child(plan: &Plan) -> ! {
    let Err(errno) = become_program(plan);
    plan.errno.store(errno, Ordering::Release);
    loop {
        // SAFETY: it takes only a number.
        let _ = unsafe { syscall(libc::SYS_exit, [127, 0, 0, 0]) };
    }
}

fn become_program(plan: &Plan) -> Result<!, i32> {
    let (no_signals, all_processors) = (0u64, u64::MAX);
    // SAFETY: every pointer is into the plan or this frame, with the layout and length that the call takes.
    unsafe {
        syscall(libc::SYS_setsid, [0; 4])?;
        syscall(libc::SYS_sched_setaffinity, [0, 8, &raw const all_processors as usize, 0])?;
        for (target, source) in plan.stdio.into_iter().enumerate() {
            syscall(libc::SYS_dup2, [source.cast_unsigned() as usize, target, 0, 0])?;
        }
        if plan.terminal {
            syscall(libc::SYS_ioctl, [0, usize::try_from(libc::TIOCSCTTY).map_err(|_| libc::EINVAL)?, 0, 0])?;
        }
        if let Some(Credentials { uid, gid, groups }) = &plan.credentials {
            syscall(libc::SYS_setgroups, [groups.len(), groups.as_ptr() as usize, 0, 0])?;
            syscall(libc::SYS_setgid, [*gid as usize, 0, 0, 0])?;
            syscall(libc::SYS_setuid, [*uid as usize, 0, 0, 0])?;
        }
        syscall(
            libc::SYS_rt_sigprocmask,
            [libc::SIG_SETMASK as usize, &raw const no_signals as usize, 0, 8],
        )?;
        if let Some(cwd) = &plan.cwd {
            plan.step.store(Step::ChangeDirectory as u8, Ordering::Relaxed);
            syscall(libc::SYS_chdir, [cwd.as_ptr() as usize, 0, 0, 0])?;
        }
        plan.step.store(Step::Execute as u8, Ordering::Relaxed);
        let mut reported = libc::ENOENT;
        for path in &plan.candidates {
            let (args, env) = (plan.args.pointers.as_ptr() as usize, plan.env.pointers.as_ptr() as usize);
            match syscall(libc::SYS_execve, [path.as_ptr() as usize, args, env, 0]) {
                Ok(()) | Err(libc::ENOENT | libc::ENOTDIR) => {}
                Err(libc::EACCES) => reported = libc::EACCES,
                Err(errno) => return Err(errno),
            }
        }
        Err(reported)
    }
}
