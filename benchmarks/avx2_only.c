/* Make every library in a process take an x86 CPU for one with AVX2 alone. ONNX Runtime has no setting for that.
 *
 *     gcc -O2 -shared -fPIC benchmarks/avx2_only.c -o avx2_only.so
 *     LD_PRELOAD=$PWD/avx2_only.so python benchmarks/peers.py ...
 *
 * Linux traps each CPUID instruction, and this answers it with the newer instructions left out. It needs a CPU with the
 * `cpuid_fault` flag. It is for measuring only, and no part of fewpatch.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != 0xA20F) { /* a real fault */
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) { /* AVX-512 and AMX */
        b &= ~0xDC230000u;
        c &= ~0x00005842u;
        d &= ~0x03C0010Cu;
    }
    if (leaf == 7 && subleaf == 1) /* AVX-VNNI, bfloat16 and AVX10 */
        a = d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

/* PyTorch's loader processes would put their own handler in the place of ours. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    int (*real)(int, const struct sigaction *, struct sigaction *) = dlsym(RTLD_NEXT, "sigaction");
    return real(number, number == SIGSEGV && action && action->sa_sigaction != answer ? NULL : action, old);
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("avx2_only: this CPU cannot trap CPUID");
        exit(1);
    }
}
