/* Linked against musl without its headers. Prints a greeting, or the xattr argv[2] of the file argv[1]. */
long getxattr(const char *path, const char *name, void *value, unsigned long size);
int printf(const char *format, ...);
unsigned getuid(void);
void exit(int status);

__asm__(".globl _start\n_start: mov %rsp, %rdi\n and $-16, %rsp\n call run");

void run(char **stack) {
    static char value[256];
    if ((long)stack[0] < 3) {
        printf("musl runs as %u\n", getuid());
    } else if (getxattr(stack[2], stack[3], value, sizeof value - 1) > 0) {
        printf("%s\n", value);
    }
    exit(0);
}
