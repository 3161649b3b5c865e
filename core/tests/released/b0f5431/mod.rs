//! What commit b0f5431 stored: `shm://` files of format 2, and months, plans and controls in Redis.

mod cases;
mod redis_data;
mod restamp;
mod shm_files;
