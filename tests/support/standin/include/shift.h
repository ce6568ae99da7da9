#define SHIFT 0
