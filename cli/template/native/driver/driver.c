// A driver for an imaginary card. Its memory holds bfloat16, and a thread of its own runs commands in order.
// One host thread calls the functions of a card. An address counts elements from the start of the card's memory.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define QUEUE_LENGTH 256

// src/driver.ts has the same list.
enum { ADD, SUB, MUL, DIV, NEG, RELU, MATMUL, UPLOAD };

typedef struct {
  int32_t op, out, a, b;
  // A map has n elements, and its inputs repeat every m and k. A product is [n, k] times [k, m].
  int32_t n, m, k;
  // For a product: 1 if a is transposed, plus 2 if b is.
  int32_t transposed;
  uint16_t *staged;
} Command;

// The blocks cover the memory, in order of address.
typedef struct Block {
  int32_t address, length, is_free;
  struct Block *next;
} Block;

typedef struct {
  uint16_t *memory;
  Block *blocks;
  int32_t used;
  Command queue[QUEUE_LENGTH];
  uint64_t queued, done;
  int closing;
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t changed;
} Card;

static float widen(uint16_t bits) {
  uint32_t word = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &word, 4);
  return value;
}

// Rounds to nearest even.
static uint16_t narrow(float value) {
  uint32_t word;
  memcpy(&word, &value, 4);
  return value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
}

static float apply(int32_t op, float a, float b) {
  switch (op) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case NEG: return -a;
    default: return a < 0 ? 0 : a;
  }
}

// Arithmetic is done in float32, and each result is rounded once.
static void execute(uint16_t *memory, Command c) {
  uint16_t *out = memory + c.out, *a = memory + c.a, *b = memory + c.b;
  if (c.op == UPLOAD) {
    memcpy(out, c.staged, (size_t)c.n * 2);
    free(c.staged);
  } else if (c.op == MATMUL) {
    for (int32_t i = 0; i < c.n; i++)
      for (int32_t j = 0; j < c.m; j++) {
        float sum = 0;
        for (int32_t p = 0; p < c.k; p++)
          sum += widen(a[c.transposed & 1 ? p * c.n + i : i * c.k + p]) *
                 widen(b[c.transposed & 2 ? j * c.k + p : p * c.m + j]);
        out[i * c.m + j] = narrow(sum);
      }
  } else {
    for (int32_t i = 0; i < c.n; i++) out[i] = narrow(apply(c.op, widen(a[i % c.m]), widen(b[i % c.k])));
  }
}

static void *serve(void *argument) {
  Card *card = argument;
  pthread_mutex_lock(&card->lock);
  while (card->done < card->queued || !card->closing) {
    if (card->done == card->queued) {
      pthread_cond_wait(&card->changed, &card->lock);
      continue;
    }
    Command command = card->queue[card->done % QUEUE_LENGTH];
    pthread_mutex_unlock(&card->lock);
    execute(card->memory, command);
    pthread_mutex_lock(&card->lock);
    card->done++;
    pthread_cond_broadcast(&card->changed);
  }
  pthread_mutex_unlock(&card->lock);
  return NULL;
}

static void enqueue(Card *card, Command command) {
  pthread_mutex_lock(&card->lock);
  while (card->queued - card->done == QUEUE_LENGTH) pthread_cond_wait(&card->changed, &card->lock);
  card->queue[card->queued++ % QUEUE_LENGTH] = command;
  pthread_cond_broadcast(&card->changed);
  pthread_mutex_unlock(&card->lock);
}

// The card's handle, or 0 if the host has no room for it.
uintptr_t card_open(int32_t length) {
  Card *card = calloc(1, sizeof *card);
  if (!card) return 0;
  card->memory = malloc((size_t)length * 2);
  card->blocks = malloc(sizeof(Block));
  pthread_mutex_init(&card->lock, NULL);
  pthread_cond_init(&card->changed, NULL);
  if (card->memory && card->blocks && pthread_create(&card->thread, NULL, serve, card) == 0) {
    *card->blocks = (Block){0, length, 1, NULL};
    return (uintptr_t)card;
  }
  free(card->memory);
  free(card->blocks);
  free(card);
  return 0;
}

void card_close(Card *card) {
  pthread_mutex_lock(&card->lock);
  card->closing = 1;
  pthread_cond_broadcast(&card->changed);
  pthread_mutex_unlock(&card->lock);
  pthread_join(card->thread, NULL);
  pthread_mutex_destroy(&card->lock);
  pthread_cond_destroy(&card->changed);
  for (Block *block = card->blocks, *next; block; block = next) {
    next = block->next;
    free(block);
  }
  free(card->memory);
  free(card);
}

// The address of the first free block that fits, or -1. An empty tensor takes one element, to have an address of its own.
int32_t card_alloc(Card *card, int32_t length) {
  if (length == 0) length = 1;
  for (Block *block = card->blocks; block; block = block->next) {
    for (Block *next; block->is_free && (next = block->next) && next->is_free; free(next)) {
      block->length += next->length;
      block->next = next->next;
    }
    if (!block->is_free || block->length < length) continue;
    if (block->length > length) {
      Block *rest = malloc(sizeof *rest);
      if (!rest) return -1;
      *rest = (Block){block->address + length, block->length - length, 1, block->next};
      block->length = length;
      block->next = rest;
    }
    block->is_free = 0;
    card->used += length;
    return block->address;
  }
  return -1;
}

// Queued commands may still read the block. That is safe, since whatever writes to it next is queued behind them.
void card_free(Card *card, int32_t address) {
  Block *block = card->blocks;
  while (block->address != address) block = block->next;
  block->is_free = 1;
  card->used -= block->length;
}

int32_t card_used(Card *card) { return card->used; }

void card_sync(Card *card) {
  pthread_mutex_lock(&card->lock);
  while (card->done < card->queued) pthread_cond_wait(&card->changed, &card->lock);
  pthread_mutex_unlock(&card->lock);
}

// Reads `data`, which is float32 if `is_wide` and else bfloat16, before it returns. 0 if the host has no room for it.
int32_t card_upload(Card *card, int32_t address, const void *data, int32_t length, int32_t is_wide) {
  uint16_t *staged = malloc((size_t)length * 2 + 1);
  if (!staged) return 0;
  for (int32_t i = 0; i < length; i++) staged[i] = is_wide ? narrow(((const float *)data)[i]) : ((const uint16_t *)data)[i];
  enqueue(card, (Command){.op = UPLOAD, .out = address, .n = length, .staged = staged});
  return 1;
}

void card_download(Card *card, int32_t address, void *data, int32_t length, int32_t is_wide) {
  card_sync(card);
  for (int32_t i = 0; i < length; i++) {
    if (is_wide) ((float *)data)[i] = widen(card->memory[address + i]);
    else ((uint16_t *)data)[i] = card->memory[address + i];
  }
}

void card_launch(Card *card, int32_t op, int32_t out, int32_t a, int32_t b, int32_t n, int32_t m, int32_t k,
                 int32_t transposed) {
  enqueue(card, (Command){op, out, a, b, n, m, k, transposed, NULL});
}
