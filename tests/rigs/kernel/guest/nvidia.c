// SPDX-License-Identifier: GPL-2.0
/*
 * Stand-in for the "nvidia" PCI driver.  It drives no hardware; it owns devices
 * and misbehaves on request.  Each writable parameter holds a list of PCI
 * addresses, or "all".  Writing a newline empties it and releases any waiter.
 */
#include <linux/delay.h>
#include <linux/idr.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

static char block_probe[256], block_remove[256], fail_probe[256];
module_param_string(block_probe, block_probe, sizeof(block_probe), 0644);
MODULE_PARM_DESC(block_probe, "devices whose probe() sleeps uninterruptibly");
module_param_string(block_remove, block_remove, sizeof(block_remove), 0644);
MODULE_PARM_DESC(block_remove, "devices whose remove() sleeps uninterruptibly");
module_param_string(fail_probe, fail_probe, sizeof(fail_probe), 0644);
MODULE_PARM_DESC(fail_probe, "devices whose probe() fails with EIO");

static int blocked;
module_param(blocked, int, 0444);
MODULE_PARM_DESC(blocked, "number of probe() and remove() calls asleep right now");

struct gpu {
	struct miscdevice node;
	atomic_t users;
	int index;
	char name[16];
	struct proc_dir_entry *listing;
};

static struct proc_dir_entry *proc_root, *proc_gpus;

static DEFINE_IDA(indexes);

static bool listed(const char *list, struct pci_dev *pdev)
{
	bool found;

	kernel_param_lock(THIS_MODULE);
	found = sysfs_streq(list, "all") || strstr(list, pci_name(pdev));
	kernel_param_unlock(THIS_MODULE);
	return found;
}

static void count_blocked(int change)
{
	kernel_param_lock(THIS_MODULE);
	blocked += change;
	kernel_param_unlock(THIS_MODULE);
}

#define sleep_while(condition)			\
	do {					\
		if (!(condition))		\
			break;			\
		count_blocked(1);		\
		while (condition)		\
			msleep(20);		\
		count_blocked(-1);		\
	} while (0)

static int gpu_open(struct inode *inode, struct file *file)
{
	atomic_inc(&container_of(file->private_data, struct gpu, node)->users);
	return 0;
}

static int gpu_release(struct inode *inode, struct file *file)
{
	atomic_dec(&container_of(file->private_data, struct gpu, node)->users);
	return 0;
}

static const struct file_operations gpu_fops = {
	.owner = THIS_MODULE,
	.open = gpu_open,
	.release = gpu_release,
};

static int show_information(struct seq_file *file, void *unused)
{
	seq_printf(file, "Device Minor: \t %d\n", ((struct gpu *)file->private)->index);
	return 0;
}

static int gpu_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct gpu *gpu;
	int err;

	sleep_while(listed(block_probe, pdev));
	if (listed(fail_probe, pdev))
		return -EIO;

	gpu = devm_kzalloc(&pdev->dev, sizeof(*gpu), GFP_KERNEL);
	if (!gpu)
		return -ENOMEM;
	gpu->index = ida_alloc(&indexes, GFP_KERNEL);
	if (gpu->index < 0)
		return gpu->index;
	snprintf(gpu->name, sizeof(gpu->name), "nvidia%d", gpu->index);
	gpu->node.name = gpu->name;
	gpu->node.minor = MISC_DYNAMIC_MINOR;
	gpu->node.fops = &gpu_fops;
	gpu->node.parent = &pdev->dev; /* So that sysfs shows which GPU has which node. */
	pci_set_drvdata(pdev, gpu);

	err = misc_register(&gpu->node);
	if (err) {
		ida_free(&indexes, gpu->index);
		return err;
	}
	gpu->listing = proc_mkdir(pci_name(pdev), proc_gpus);
	proc_create_single_data("information", 0444, gpu->listing, show_information, gpu);
	return 0;
}

static void gpu_remove(struct pci_dev *pdev)
{
	struct gpu *gpu = pci_get_drvdata(pdev);

	sleep_while(listed(block_remove, pdev) || atomic_read(&gpu->users));
	proc_remove(gpu->listing);
	misc_deregister(&gpu->node);
	/* An open() may have slipped in before the node went away. */
	sleep_while(atomic_read(&gpu->users));
	ida_free(&indexes, gpu->index);
}

static const struct pci_device_id gpu_ids[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID), .class = 0x030200, .class_mask = ~0 },
	{ }
};
MODULE_DEVICE_TABLE(pci, gpu_ids);

static struct pci_driver gpu_driver = {
	.name = "nvidia",
	.id_table = gpu_ids,
	.probe = gpu_probe,
	.remove = gpu_remove,
};

/* An open /dev/nvidiactl holds no GPU, but keeps the module from being unloaded. */
static const struct file_operations control_fops = {
	.owner = THIS_MODULE,
};

static struct miscdevice control = {
	.name = "nvidiactl",
	.minor = MISC_DYNAMIC_MINOR,
	.fops = &control_fops,
};

/* Containers need this node too. */
static struct miscdevice unified_memory = {
	.name = "nvidia-uvm",
	.minor = MISC_DYNAMIC_MINOR,
	.fops = &control_fops,
};

static int __init nvidia_init(void)
{
	int err = misc_register(&control);

	if (err)
		return err;
	err = misc_register(&unified_memory);
	if (err)
		goto no_unified_memory;
	proc_root = proc_mkdir("driver/nvidia", NULL);
	proc_gpus = proc_mkdir("gpus", proc_root);
	err = pci_register_driver(&gpu_driver);
	if (!err)
		return 0;
	proc_remove(proc_root);
	misc_deregister(&unified_memory);
no_unified_memory:
	misc_deregister(&control);
	return err;
}
module_init(nvidia_init);

static void __exit nvidia_exit(void)
{
	pci_unregister_driver(&gpu_driver);
	proc_remove(proc_root);
	misc_deregister(&unified_memory);
	misc_deregister(&control);
}
module_exit(nvidia_exit);

MODULE_DESCRIPTION("Stand-in for the nvidia PCI driver, with fault injection");
MODULE_LICENSE("GPL");
